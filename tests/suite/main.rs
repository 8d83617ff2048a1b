//! The integration tests, as one program so that they link once.

mod branches;
mod browser;
mod checkpoints;
mod common;
#[cfg(any(feature = "cuda", feature = "emulate-cuda"))]
mod cuda;
mod devices;
mod families;
mod faults;
mod files;
mod gradients;
mod hub;
mod instruments;
mod lab;
mod lab_studies;
mod programs;
mod real_models;
mod stored;
mod study;
mod training;
mod usage;
