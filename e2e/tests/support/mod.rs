//! Servers, clients and sample objects for the tests. Everything listens on loopback.

mod bastion;
mod chart;
mod client;
mod endpoint;
mod forms;
mod gateway;
mod lab;
mod laptop;
mod objects;
mod pki;
mod plane;
mod pool;
pub(crate) mod process;
mod proxy;
mod registry;
mod relay;
mod signers;
mod stub;

use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub(crate) use bastion::Bastion;
pub(crate) use client::{APPLY, Client, JSON, MERGE, Reply, STRATEGIC};
pub(crate) use endpoint::{Output, Upgrade};
pub(crate) use forms::Form;
pub(crate) use gateway::{Fault, Gateway};
pub(crate) use lab::Lab;
pub(crate) use laptop::{Laptop, Run};
pub(crate) use objects::*;
pub(crate) use pki::{Authority, DAY, Pair, User};
pub(crate) use plane::Plane;
pub(crate) use process::Scratch;
pub(crate) use proxy::{Proxy, Serve};
pub(crate) use registry::{Image, Registry};
pub(crate) use relay::Relay;
pub(crate) use signers::{Cosign, Format, Notation};
pub(crate) use stub::{Answer, Stub};

/// Generous, because it only decides how long a failing test takes on a busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub(crate) fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(in_time(holds), "timed out waiting until {what}");
}

fn in_time(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    true
}

#[track_caller]
pub(crate) fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from: {text}");
    }
}

/// The id in a denial or a warning.
#[track_caller]
pub(crate) fn denial_id(text: &str) -> String {
    let (_, rest) = text
        .rsplit_once("(id ")
        .unwrap_or_else(|| panic!("no id in: {text}"));
    rest.split_once(')').unwrap().0.to_owned()
}

/// A port for a child to listen on. It is below the ephemeral range, where an outgoing
/// connection could take it before the child binds it.
pub(crate) fn free_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let first = std::process::id() % 40 * 500;
    (0..20_000)
        .map(|_| 10_300 + (first + TAKEN.fetch_add(1, Ordering::Relaxed)) % 20_000)
        .map(|port| u16::try_from(port).unwrap())
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("a free port")
}
