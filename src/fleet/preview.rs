//! An itinerary, told to a person or as the `plan` event.

use std::collections::{BTreeMap, BTreeSet};

use console::style;
use serde_json::{Value, json};

use super::Roll;
use super::itinerary::Itinerary;
use super::route::{self, Leg, Member};
use crate::checks::{self, Finding};
use crate::kubeadm::release::Release;
use crate::model::Image;
use crate::report::{self, edits, fold, some_of};

fn section(title: &str, lines: impl IntoIterator<Item = String>) -> Option<String> {
    let lines: Vec<_> = lines.into_iter().map(|line| fold(&line, 2, 4)).collect();
    (!lines.is_empty()).then(|| format!("{}\n{}", style(title).bold(), lines.join("\n")))
}

impl Roll {
    pub(super) fn show(&self, members: &[Member], itinerary: &Itinerary, findings: &[Finding]) {
        let (legs, mut sections) = self.legs(members, itinerary);
        if itinerary.has_work() {
            let inputs = self.options.inputs.keys().map(|path| path.display().to_string());
            sections.extend(section("Images besides Kubernetes' own", self.other_images(itinerary)));
            sections.extend(section("Sent to every node, from --config and --patches", inputs));
            sections.extend(section(edits::KEPT, self.kept_edits()));
        }
        let kubelets: BTreeSet<_> = members.iter().filter_map(|member| member.kubelet.as_ref()).collect();
        let state = if kubelets.iter().all(|kubelet| **kubelet == itinerary.running) {
            format!("The cluster runs {}.", itinerary.running)
        } else {
            format!("The control plane runs {}; kubelets run {}.", itinerary.running, some_of(kubelets))
        };
        let fields =
            json!({"from": itinerary.running, "version": self.options.target, "legs": legs, "findings": findings});
        self.events.tell("plan", fields, || {
            report::result(format!("{}\n\n{}", fold(&state, 0, 2), sections.join("\n")).trim_end());
            findings.iter().for_each(checks::mention);
        });
    }

    /// The legs that have work, as JSON and as text.
    fn legs(&self, members: &[Member], itinerary: &Itinerary) -> (Vec<Value>, Vec<String>) {
        let room = self.options.max_unavailable.room(members);
        let control_planes: Vec<_> =
            members.iter().filter(|member| member.control_plane).map(|member| &member.name).collect();
        let (mut legs, mut sections) = (Vec::new(), Vec::new());
        for (leg, rolled) in &itinerary.legs {
            match leg {
                Leg::ControlPlanes(version) if itinerary.has_control_plane_work => {
                    legs.push(json!({"stage": "control-plane", "version": version, "nodes": control_planes}));
                    let line = format!("{}, one at a time; then the add-ons", some_of(&control_planes));
                    sections.extend(section(&format!("Control planes to {}", Release::nearest(version)), [line]));
                }
                Leg::ControlPlanes(version) if itinerary.has_addon_work => {
                    legs.push(json!({"stage": "addons", "version": version, "nodes": []}));
                    sections.push(style(format!("Add-ons to {version}")).bold().to_string());
                }
                Leg::Kubelets { version, .. } if !rolled.is_empty() => {
                    let drained = match rolled.iter().filter(|member| self.skips_drain(member, version)).count() {
                        0 => "drained",
                        spared if spared == rolled.len() => "cordoned but not drained",
                        _ => "drained only if its minor changes",
                    };
                    let mut lines =
                        vec![format!("each node is {drained}, and gets kubeadm and kubectl too if it has them")];
                    for wave in route::waves(rolled.clone()) {
                        let names: Vec<_> = wave.members.iter().map(|member| &member.name).collect();
                        let width = if wave.is_serial { 1 } else { room };
                        legs.push(json!({
                            "stage": "kubelet", "version": version, "wave": wave.title, "atOnce": width, "nodes": names,
                        }));
                        let pace = match names.len() {
                            1 if wave.title == route::CANARY => " (alone, before the others)".to_owned(),
                            1 => String::new(),
                            _ => format!(" ({width} at a time)"),
                        };
                        lines.push(format!("{}: {}{pace}", wave.title, some_of(names)));
                    }
                    let oldest = rolled.iter().filter_map(|member| member.kubelet.as_ref()).min().unwrap_or(version);
                    sections.extend(section(&format!("Kubelets from {oldest} to {version}"), lines));
                }
                _ => {}
            }
        }
        (legs, sections)
    }

    /// Mostly etcd and CoreDNS, whose versions the target's name does not tell.
    fn other_images(&self, itinerary: &Itinerary) -> BTreeSet<String> {
        let is_a_hop = |image: &&String| {
            let version = Image::parse(image).version();
            itinerary.legs.iter().any(|(leg, _)| Some(leg) == version.clone().map(Leg::ControlPlanes).as_ref())
        };
        let prepared = self.progress.prepared.borrow();
        let states = prepared.values().filter_map(|node| node.description.control_plane.as_ref());
        states.flat_map(|state| &state.images).filter(|image| !is_a_hop(image)).cloned().collect()
    }

    fn kept_edits(&self) -> Vec<String> {
        let (prepared, mut kept) = (self.progress.prepared.borrow(), BTreeMap::<_, Vec<_>>::new());
        for (node, prepared) in prepared.iter() {
            prepared.description.kept_edits.iter().for_each(|edit| kept.entry(edit).or_default().push(node));
        }
        kept.iter().map(|(edit, nodes)| format!("{edit} (on {})", some_of(nodes))).collect()
    }
}
