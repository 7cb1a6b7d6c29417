//! Clients that hold on to connections and bodies, while others go on working.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use crate::support::*;

const THREE_MIB: usize = 3 << 20;

fn is_closed(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    !matches!(stream.read(&mut [0; 64]), Err(error) if error.kind() == ErrorKind::WouldBlock)
}

#[test]
fn a_flood_of_silent_connections_displaces_only_itself() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    let client = proxy.client(&lab.plane.tom);
    let mut watch = client.follow(&format!("{CONFIG_MAPS}?watch=1"));
    rlimit::increase_nofile_limit(8192).unwrap();
    let flood: Vec<TcpStream> = (0..1500)
        .map(|_| TcpStream::connect(("127.0.0.1", proxy.port)).unwrap())
        .collect();

    proxy
        .client(&lab.plane.carol)
        .create(&config_map("c", "blue"))
        .ok();
    assert_mentions(&watch.next().unwrap(), &["ADDED"]);
    assert!(flood[..400].iter().all(is_closed), "the oldest make room");
    eventually("the rest time out", || flood.iter().all(is_closed));
}

#[test]
fn a_pile_of_large_bodies_gets_429_and_small_writes_go_on() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    let (tom, carol) = (&lab.plane.tom, &lab.plane.carol);
    let mut stalled: Vec<_> = (0..20)
        .map(|_| proxy.begin_post(tom, CONFIG_MAPS, THREE_MIB))
        .collect();
    for stream in &mut stalled {
        stream.write_all(b"{").unwrap();
    }
    let large = config_map("large", &"x".repeat(500_000));
    proxy.client(tom).create(&config_map("small", "blue")).ok();
    proxy
        .client(tom)
        .create(&config_map("c", "pink"))
        .denied_by("no-pink");
    proxy.client(carol).create(&large).ok();

    let mut answer = [0; 12];
    stalled.pop().unwrap().read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 429");
    drop(stalled);
    eventually("the room is free again", || {
        proxy.client(tom).put(&large).succeeded()
    });
}

#[test]
fn a_client_that_hangs_up_mid_body_stores_nothing() {
    let lab = Lab::new();
    let proxy = lab.enforce(NO_PINK);
    let whole = config_map("cut", "blue").to_string();
    for _ in 0..10 {
        // What does arrive is a complete object, so only the missing byte can stop it.
        let mut stream = proxy.begin_post(&lab.plane.tom, CONFIG_MAPS, whole.len() + 1);
        stream.write_all(whole.as_bytes()).unwrap();
        stream.flush().unwrap();
    }
    proxy
        .client(&lab.plane.tom)
        .create(&config_map("cut", "blue"))
        .ok();
}
