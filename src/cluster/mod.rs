//! Builds a snapshot on a Ballista cluster.
//!
//! The client drives the build, as it would on one machine, and submits each stage as a Ballista
//! job. A task leaves its rows in its executor's shuffle files, from which later tasks fetch them.
//! Only the snapshot's own rows go to the cache.

mod client;
mod engine;
mod executor;
mod failure;
mod job;
mod lineage;
mod message;
mod peers;
mod release;
mod request;
mod scheduler;
mod secret;
mod services;
mod shuffle_files;
mod shuffle_reader;
mod steps;

pub(crate) use client::ClusterClient;
pub(crate) use engine::OwnPlansOnly;
pub(crate) use executor::{ExecutorSetup, TaskServer};
pub(crate) use job::PlanCodec;
pub(crate) use release::release_name;
pub(crate) use request::SentSpec;
pub(crate) use scheduler::{reach, resolve};
pub(crate) use secret::Secret;
pub(crate) use services::{scheduler_routes, shuffle_service};
pub(crate) use shuffle_files::WorkDir;
