//! The integration tests, as one program so that they link once.

mod branches;
mod browser;
mod checkpoints;
mod circuits;
mod cluster;
mod common;
#[cfg(any(feature = "cuda", feature = "emulate-cuda"))]
mod cuda;
mod devices;
mod families;
mod faults;
mod figures;
mod files;
mod gradients;
mod hub;
mod instruments;
mod keep;
mod lab;
mod lab_studies;
mod library;
mod placement;
mod programs;
mod prompts;
mod real_inputs;
mod real_models;
mod reuse;
mod second_oracle;
mod site_gradients;
mod statistics;
mod stored;
mod study;
mod tables;
mod training;
mod usage;
