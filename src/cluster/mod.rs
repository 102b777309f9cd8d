//! `upgrade cluster` and the `cluster` commands: they change every node from a workstation.
//!
//! [`roll`] has the whole sequence: read an [`inventory`], make a [`plan`], check and preview it, stage files, and
//! hand the plan to the [`executor`]. docs/architecture.md follows one kubelet's upgrade through it.

mod address_book;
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
mod resources;
pub mod restore;
pub mod roll;
pub mod saved_plan;
pub mod soak;
mod staging;
#[cfg(test)]
mod tests;
mod untried;
pub mod way_back;
mod workloads;

pub use self::context::Context;
