//! Tests of the planner and of whole rolls, with no cluster.

mod drains;
mod gates;
mod interruptions;
mod maintenance;
mod planner;
mod rolls;
mod saved_plans;
pub(super) mod simulation;
mod syncs;
mod untried;
mod way_back;
