//! The order of a roll, worked out with no I/O.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::facts::cluster::ListedNode;
use crate::kubeadm::skew::KUBELET_LAG;
use crate::model::Version;

/// Each node in flight holds an ssh process and polls the API, so a large budget is not used whole.
pub const WIDEST: usize = 100;
pub const CANARY: &str = "canary";

/// A node, as a roll sees it.
#[derive(Clone, Debug, Default)]
pub struct Member {
    pub name: String,
    pub address: Option<String>,
    pub zone: String,
    pub kubelet: Option<Version>,
    pub control_plane: bool,
    pub linux: bool,
    pub ready: bool,
    pub cordon: Cordon,
    pub has_our_taint: bool,
    /// A pod with no tolerations could be sent there.
    pub takes_pods: bool,
    /// It matches `--node-selector`.
    pub selected: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Cordon {
    #[default]
    None,
    /// An earlier roll stopped at this node.
    Ours,
    Operators,
}

impl From<ListedNode> for Member {
    fn from(node: ListedNode) -> Self {
        let summary = node.summary();
        let internal = node.status.addresses.into_iter().find(|address| address.kind == "InternalIP");
        Self {
            // A kubelet reports its own addresses, so only a plain IP address is believed.
            address: internal
                .map(|address| address.value)
                .filter(|address| address.parse::<std::net::IpAddr>().is_ok()),
            zone: node.metadata.labels.zone,
            kubelet: summary.kubelet.parse().ok(),
            control_plane: summary.control_plane,
            linux: matches!(node.status.node_info.operating_system.as_str(), "linux" | ""),
            ready: summary.ready,
            cordon: match (node.metadata.annotations.cordoned_by_us, node.spec.unschedulable) {
                (Some(_), _) => Cordon::Ours,
                (None, true) => Cordon::Operators,
                (None, false) => Cordon::None,
            },
            has_our_taint: node.spec.taints.iter().any(|taint| taint.key == super::marks::OUTDATED),
            takes_pods: !node.spec.unschedulable
                && node.spec.taints.iter().all(|taint| taint.effect == "PreferNoSchedule"),
            selected: true,
            name: summary.name,
        }
    }
}

impl Member {
    pub fn is_behind(&self, version: &Version) -> bool {
        self.kubelet.as_ref().is_some_and(|kubelet| kubelet < version)
    }

    pub fn is_too_old_for(&self, version: &Version) -> bool {
        self.kubelet.as_ref().is_some_and(|kubelet| kubelet.minor() + KUBELET_LAG < version.minor())
    }

    /// Why its kubelet cannot be rolled. One that we left cordoned is taken up again, Ready or not.
    pub fn obstacle(&self) -> Option<&'static str> {
        match self {
            Self { linux: false, .. } => Some("it does not run Linux"),
            Self { ready: false, cordon: Cordon::None | Cordon::Operators, .. } => Some("it is not Ready"),
            _ => None,
        }
    }

    pub fn uses_budget(&self) -> bool {
        !self.control_plane && !self.ready && self.cordon != Cordon::Ours
    }
}

/// One stretch of a roll.
#[derive(Clone, Debug, PartialEq)]
pub enum Leg {
    ControlPlanes(Version),
    /// Before a further hop, only the kubelets that would be too old for it.
    Kubelets {
        version: Version,
        next: Option<Version>,
    },
}

impl Leg {
    pub fn rolls(&self, member: &Member) -> bool {
        let Self::Kubelets { version, next } = self else { return false };
        let is_due = next.as_ref().map_or(member.is_behind(version), |next| member.is_too_old_for(next));
        member.selected && (is_due || (next.is_none() && member.cordon == Cordon::Ours))
    }
}

/// The legs, each with the nodes whose kubelets it rolls as the cluster stands now.
pub fn legs(running: &Version, hops: &[Version], members: &[Member]) -> Vec<(Leg, Vec<Member>)> {
    let (mut members, mut legs, mut reached) = (members.to_vec(), Vec::new(), running);
    for next in hops.iter().map(Some).chain([None]) {
        let leg = Leg::Kubelets { version: reached.clone(), next: next.cloned() };
        let mut rolled = Vec::new();
        for member in members.iter_mut().filter(|member| leg.rolls(member) && member.obstacle().is_none()) {
            rolled.push(member.clone());
            member.kubelet = Some(reached.clone());
        }
        if !rolled.is_empty() || next.is_none() {
            legs.push((leg, rolled));
        }
        if let Some(hop) = next {
            legs.push((Leg::ControlPlanes(hop.clone()), Vec::new()));
            reached = hop;
        }
    }
    legs
}

/// Nodes that may be down together. A wave ends before the next begins.
pub struct Wave {
    pub title: String,
    pub members: Vec<Member>,
    pub is_serial: bool,
}

pub fn waves(mut members: Vec<Member>) -> Vec<Wave> {
    members.sort_by(|a, b| (&a.zone, &a.name).cmp(&(&b.zone, &b.name)));
    let mut take = |title: &str, is_in: &mut dyn FnMut(&Member) -> bool| Wave {
        title: title.to_owned(),
        members: members.extract_if(.., |member| is_in(member)).collect(),
        is_serial: true,
    };
    let mut first = true;
    let mut waves = vec![
        take("begun earlier", &mut |member| member.cordon == Cordon::Ours),
        take(CANARY, &mut |member| !member.control_plane && std::mem::take(&mut first)),
        take("control planes", &mut |member| member.control_plane),
    ];
    let mut zones: BTreeMap<String, Vec<Member>> = BTreeMap::new();
    members.into_iter().for_each(|member| zones.entry(member.zone.clone()).or_default().push(member));
    let title = |zone: String| if zone.is_empty() { "workers".to_owned() } else { format!("workers in {zone}") };
    waves.extend(zones.into_iter().map(|(zone, members)| Wave { title: title(zone), members, is_serial: false }));
    waves.retain(|wave| !wave.members.is_empty());
    waves
}

#[derive(Clone, Copy, Debug)]
pub enum MaxUnavailable {
    Count(usize),
    Percent(usize),
}

impl FromStr for MaxUnavailable {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.strip_suffix('%').map(str::parse), text.parse()) {
            (Some(Ok(percent @ 1..=100)), _) => Ok(Self::Percent(percent)),
            (None, Ok(count @ 1..)) => Ok(Self::Count(count)),
            _ => Err("give a count such as 2, or a percentage such as 10%"),
        }
    }
}

impl MaxUnavailable {
    /// How many workers a roll may take down, beside those that are down already.
    pub fn room(self, members: &[Member]) -> usize {
        let budget = match self {
            Self::Count(count) => count,
            Self::Percent(percent) => {
                (members.iter().filter(|member| !member.control_plane).count() * percent / 100).max(1)
            }
        };
        budget.saturating_sub(members.iter().filter(|member| member.uses_budget()).count()).min(WIDEST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn worker(name: &str, minor: u64) -> Member {
        let kubelet = Some(Version::kubernetes(minor, 0));
        Member { name: name.into(), kubelet, linux: true, ready: true, selected: true, ..Member::default() }
    }

    fn drains(from: u64, to: u64, members: &[Member]) -> Vec<String> {
        let hops: Vec<_> = (from + 1..=to).map(|minor| Version::kubernetes(minor, 0)).collect();
        let describe = |(leg, rolled): (Leg, Vec<Member>)| match leg {
            Leg::Kubelets { version, .. } => {
                rolled.iter().map(|member| format!("{} {}", member.name, version.minor())).collect()
            }
            Leg::ControlPlanes(_) => Vec::new(),
        };
        legs(&Version::kubernetes(from, 0), &hops, members).into_iter().flat_map(describe).collect()
    }

    #[test]
    fn a_worker_is_drained_only_as_often_as_skew_requires() {
        assert_eq!(drains(31, 34, &[worker("a", 31), worker("b", 29)]), ["b 32", "a 34", "b 34"]);
        assert_eq!(drains(29, 36, &[worker("a", 29)]), ["a 32", "a 35", "a 36"]);
        assert_eq!(drains(34, 34, &[worker("a", 34)]), [""; 0]);
    }

    #[test]
    fn waves_keep_zones_apart_and_start_with_a_canary() {
        let zoned = |name, zone: &str| Member { zone: zone.into(), ..worker(name, 33) };
        let members = vec![
            zoned("b2", "b"),
            zoned("a1", "a"),
            zoned("b1", "b"),
            zoned("a2", "a"),
            Member { control_plane: true, ..zoned("cp", "a") },
            Member { cordon: Cordon::Ours, ..zoned("half", "b") },
        ];
        let names = |wave: &Wave| wave.members.iter().map(|member| member.name.as_str()).collect::<Vec<_>>().join(" ");
        assert_eq!(waves(members).iter().map(names).collect::<Vec<_>>(), ["half", "a1", "cp", "a2", "b1 b2"]);
    }

    #[test]
    fn a_node_that_is_down_uses_the_budget_and_a_cordoned_one_does_not() {
        let mut members = vec![worker("a", 33); 35];
        members[0].cordon = Cordon::Operators;
        assert_eq!(MaxUnavailable::Percent(10).room(&members), 3);
        members[1].ready = false;
        assert_eq!([MaxUnavailable::Percent(10), MaxUnavailable::Percent(1)].map(|max| max.room(&members)), [2, 0]);
    }
}
