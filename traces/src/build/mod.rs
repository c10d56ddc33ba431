//! What recordings and importers build a timeline with.

pub mod correlate;
mod patterns;
mod tables;

pub use tables::{Ids, Tables};
