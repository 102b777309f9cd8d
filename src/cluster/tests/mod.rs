//! Tests of the planner and of whole rolls, with no cluster.

mod drains;
mod interruptions;
mod planner;
mod rolls;
mod saved_plans;
mod simulation;
mod untried;
