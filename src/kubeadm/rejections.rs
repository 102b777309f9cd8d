//! Finds the flags and feature gates that a component's binary rejects, by starting it so that it exits once it has
//! parsed them. Its `--help` would not do, because that omits hidden flags and every stable or locked gate.

use super::kubelet_command::parse_bool;
use crate::error::{Error, Result};

pub const GATES: &str = "feature-gates";
/// The kubelet sets its gates after it handles `--version`, so it is stopped by a file that cannot exist.
const IMPOSSIBLE_FILE: &str = "/dev/null/kubewinch";
/// A binary that accepts this gate has not looked at the gates.
const IMPOSSIBLE_GATE: &str = "KubewinchNoSuchGate";
/// Each start finds one fault.
const MAX_STARTS: usize = 30;

/// A flag's name and value. Each feature gate is a flag of its own, as in `("feature-gates", "NodeSwap=false")`.
pub type Flag = (String, String);

/// How a process ended, with its stdout and stderr.
pub struct Exit {
    pub succeeded: bool,
    pub output: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    UnknownFlag,
    UnknownGate,
    LockedGate,
    /// The first gate is on, and needs the second, which is off.
    Dependency(String, String),
}

/// Parses one entry of `--feature-gates` into the gate's name and whether it is on.
pub fn gate_setting(entry: &str) -> (&str, bool) {
    let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
    (name.trim().trim_start_matches("kube:"), parse_bool(value) == Some(true))
}

/// Returns each flag that the binary rejects. `start` runs the binary with these arguments. An error means that it is
/// not known what the binary accepts.
pub async fn find(
    component: &str,
    mut flags: Vec<Flag>,
    start: impl AsyncFn(Vec<String>) -> Result<Exit>,
) -> Result<Vec<(Flag, Reason)>> {
    let mut rejected = Vec::new();
    for _ in 0..MAX_STARTS {
        let exit = start(arguments(component, &flags)).await?;
        let fault = flags.iter().enumerate().find_map(|(index, flag)| Some((index, fault_of(flag, &exit.output)?)));
        match fault.or_else(|| broken_dependency(&flags, &exit.output).map(|(index, reason)| (index, Some(reason)))) {
            Some((index, fault)) => {
                let flag = flags.remove(index);
                rejected.extend(fault.map(|reason| (flag, reason)));
            }
            None if exit.succeeded || exit.output.contains(IMPOSSIBLE_FILE) => {
                let control = [(GATES.to_owned(), format!("{IMPOSSIBLE_GATE}=true"))];
                if flags.iter().any(|(name, _)| name == GATES)
                    && fault_of(&control[0], &start(arguments(component, &control)).await?.output).is_none()
                {
                    return Err(Error::failed("it exits before it looks at its feature gates"));
                }
                return Ok(rejected);
            }
            None => {
                let output = crate::redact::output(&exit.output);
                let said = output.lines().rfind(|line| line.contains("rror") || line.contains("failed"));
                return Err(Error::failed(format!("it failed: {}", said.unwrap_or("it gave no reason").trim())));
            }
        }
    }
    if rejected.is_empty() { Err(Error::failed("it rejects too many values")) } else { Ok(rejected) }
}

fn arguments(component: &str, flags: &[Flag]) -> Vec<String> {
    let stop = if component == "kubelet" { format!("--config={IMPOSSIBLE_FILE}") } else { "--version".into() };
    flags.iter().map(|(name, value)| format!("--{name}={value}")).chain([stop]).collect()
}

/// Whether the output complains of this flag, and why. A bad value has no reason: it is not reported, because a
/// variable in it may not have been expanded.
fn fault_of((name, value): &Flag, output: &str) -> Option<Option<Reason>> {
    let names = |complaint: &str, name: &str| {
        let is_name = |c: char| c.is_alphanumeric() || c == '-';
        output.split(complaint).skip(1).any(|rest| rest.split(|c| !is_name(c)).next() == Some(name))
    };
    if name != GATES {
        let has_bad_value = output.replace('\\', "").contains(&format!("--{name}\" flag: "));
        return names("unknown flag: --", name).then_some(Some(Reason::UnknownFlag)).or(has_bad_value.then_some(None));
    }
    let complaints =
        [("unrecognized feature gate: ", Reason::UnknownGate), ("cannot set feature gate ", Reason::LockedGate)];
    let (gate, _) = gate_setting(value);
    complaints.into_iter().find(|(complaint, _)| names(complaint, gate)).map(|(_, reason)| Some(reason))
}

/// Finds a complaint that a gate is on without one that it needs, and the index of the setting that causes it.
fn broken_dependency(flags: &[Flag], output: &str) -> Option<(usize, Reason)> {
    let (before, after) = output.split_once(" is enabled, but depends on features that are disabled: [")?;
    let dependent = before.rsplit(|c: char| !c.is_alphanumeric()).next()?;
    let needed = after.split([' ', ']']).next()?;
    let position = |gate| flags.iter().position(|(name, value)| name == GATES && gate_setting(value).0 == gate);
    let index = super::gate_dependencies::causes(dependent, needed).into_iter().find_map(position)?;
    Some((index, Reason::Dependency(dependent.into(), needed.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What kubelet 1.34.3 prints for each argument, in the order in which it looks.
    const KUBELET: [(&str, &str); 6] = [
        ("--register-schedulable=", r#"err="failed to parse kubelet flag: unknown flag: --register-schedulable""#),
        (
            "--max-pods=$",
            r#"err="failed to parse kubelet flag: invalid argument \"$N\" for \"--max-pods\" flag: strconv"#,
        ),
        (
            "=Nope=",
            r#"err="failed to set feature gates from initial flags-based config: unrecognized feature gate: Nope""#,
        ),
        ("=KubewinchNoSuchGate=", "unrecognized feature gate: KubewinchNoSuchGate\""),
        ("=NodeSwap=false", r#"err="cannot set feature gate NodeSwap to false, feature is locked to true""#),
        ("--config=", r#"err="failed to load kubelet config file, path: /dev/null/kubewinch, error: failed to load"#),
    ];

    async fn ask(line: &str, answers: &[(&str, &str)]) -> Result<Vec<(String, Reason)>> {
        let start = async |arguments: Vec<String>| {
            let answer = answers.iter().find(|(cause, _)| arguments.iter().any(|word| word.contains(cause)));
            Ok(Exit { succeeded: answer.is_none(), output: answer.map_or("", |(_, output)| output).to_owned() })
        };
        let found = find("kubelet", crate::kubeadm::shape::flag_values(line.split(' ')), start).await?;
        Ok(found.into_iter().map(|((name, value), reason)| (format!("{name}={value}"), reason)).collect())
    }

    #[tokio::test]
    async fn every_rejected_flag_and_gate_is_found_and_a_bad_value_hides_none() {
        let line = "--register --max-pods=$N --register-schedulable --feature-gates=No=true --feature-gates=Nope=true \
                    --feature-gates=NodeSwap=false";
        let expected = [
            ("register-schedulable=true", Reason::UnknownFlag),
            ("feature-gates=Nope=true", Reason::UnknownGate),
            ("feature-gates=NodeSwap=false", Reason::LockedGate),
        ];
        assert_eq!(ask(line, &KUBELET).await.unwrap(), expected.map(|(flag, reason)| (flag.to_owned(), reason)));
    }

    #[tokio::test]
    async fn a_gate_that_another_needs_is_blamed_on_the_setting_that_turns_it_off() {
        // What kubelet 1.35.6 prints.
        let said = r#"err="failed to set feature gates from initial flags-based config: GracefulNodeShutdownBasedOnPodPriority is enabled, but depends on features that are disabled: [GracefulNodeShutdown]""#;
        let answers = [&[("=GracefulNodeShutdown=false", said)], &KUBELET[..]].concat();
        let found = ask("--feature-gates=A=true --feature-gates=GracefulNodeShutdown=false", &answers).await.unwrap();
        let reason = Reason::Dependency("GracefulNodeShutdownBasedOnPodPriority".into(), "GracefulNodeShutdown".into());
        assert_eq!(found, [("feature-gates=GracefulNodeShutdown=false".to_owned(), reason)]);
    }

    #[tokio::test]
    async fn a_binary_that_ignores_its_gates_or_fails_otherwise_does_not_count_as_accepting() {
        assert!(ask("--feature-gates=A=true", &[]).await.unwrap_err().cause.contains("before it looks"));
        assert!(ask("--v=2", &[("--v", "exec format error")]).await.unwrap_err().cause.contains("exec format"));
    }
}
