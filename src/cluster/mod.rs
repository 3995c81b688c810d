//! Builds a snapshot on a Ballista cluster.
//!
//! A build on one machine is a fixed series of rounds, each a number of jobs that may run in any
//! order. Here every executor runs that same series, as a replica, and each round is one Ballista
//! job: its tasks run the round's jobs and store their rows in the cache, and a last task gathers
//! what they report into a journal, from which all replicas go on. The code and the cuts are those
//! of a local build, so the snapshot is too. The client only submits rounds and publishes the head.

mod client;
mod host;
mod notes;
mod order;
mod replica;
mod scheduler;
mod tasks;

pub(crate) use client::ClusterClient;
pub(crate) use host::{Host, Log};
pub(crate) use order::{Order, Recipe, release};
pub(crate) use scheduler::reach;
pub(crate) use tasks::Codec;

use std::net::{SocketAddr, ToSocketAddrs};

use crate::error::{Error, Result};

/// The addresses of `HOST:PORT`, which may have `http://` or `df://` before it.
pub(crate) fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let bare = address.split_once("://").map_or(address, |(_, rest)| rest).trim_end_matches('/');
    let wrong = |cause: &dyn std::fmt::Display| {
        Error::setting(format!("cannot use \"{address}\" as an address: {cause}"))
            .with_help("write it as HOST:PORT, such as 127.0.0.1:50050")
    };
    if address.starts_with("https://") {
        return Err(wrong(&"the cluster does not speak TLS"));
    }
    let found: Vec<_> = bare.to_socket_addrs().map_err(|cause| wrong(&cause))?.collect();
    if found.is_empty() { Err(wrong(&"the host has no address")) } else { Ok(found) }
}
