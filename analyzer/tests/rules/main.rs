//! The attribution rules, each on a timeline small enough to work out by hand.

mod dataloader;
mod flame;
mod partition;
mod ranks;
mod scene;
mod steps;
mod text;
mod waiting;
