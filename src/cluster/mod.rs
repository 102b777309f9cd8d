//! `upgrade cluster` and `cluster sync`: roll every node from a workstation.
//!
//! [`roll`] has the whole sequence: read an [`inventory`], make a [`plan`], check and preview it, stage files, and
//! hand the plan to the [`executor`]. docs/architecture.md follows one kubelet's upgrade through it.

mod checks;
mod context;
mod controllers;
pub mod deadline;
mod drain;
mod drain_checks;
pub mod drift;
mod estimate;
pub mod events;
mod executor;
mod gates;
pub mod health_check;
pub mod history;
mod hook_runs;
pub mod hooks;
mod inventory;
mod leaders;
mod maintenance_checks;
mod marks;
mod node_cache;
mod node_info;
mod node_tasks;
pub mod options;
pub mod plan;
mod planner;
mod pods;
pub mod preview;
mod reboot;
pub mod record;
pub mod roll;
pub mod saved_plan;
mod staging;
#[cfg(test)]
mod tests;
mod untried;
mod workloads;

pub use self::context::Context;
