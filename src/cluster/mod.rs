//! Builds a snapshot on a Ballista cluster.
//!
//! The client drives the build, as it would on one machine. It writes each stage to the cache and
//! submits it as one Ballista job. An executor plans the spec once, for its tables and functions,
//! and then runs whichever tasks it is given. Their rows go through the exchange.

mod client;
mod exchange;
mod executor;
mod failure;
mod files;
mod job;
mod message;
mod release;
mod request;
mod scheduler;
mod steps;

pub(crate) use client::ClusterClient;
pub(crate) use executor::TaskServer;
pub(crate) use job::PlanCodec;
pub(crate) use release::release_name;
pub(crate) use request::SentSpec;
pub(crate) use scheduler::{reach, resolve};
