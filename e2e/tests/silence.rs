//! Connections to the API server that a NAT or load balancer has forgotten.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::*;

fn sync_age(proxy: &Proxy) -> f64 {
    let metrics = proxy.metrics();
    let mut lines = metrics.lines();
    let age = lines.find_map(|line| line.strip_prefix("kubegate_policy_sync_age_seconds "));
    age.unwrap().parse().unwrap()
}

/// Both slow cases run at once, each on a proxy of its own.
#[test]
fn a_forgotten_watch_is_replaced_within_a_minute_and_its_age_counts_from_the_silence() {
    let lab = Lab::new();
    let relays = [(); 2].map(|()| Relay::to(lab.server.port));
    let [recovers, cut_off] = [0, 1].map(|at| lab.serve().through(relays[at].port).start());
    let registrations = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    let registration = format!("{registrations}/kubegate-{}", recovers.home);
    assert_eq!([&recovers, &cut_off].map(sync_age), [0.0; 2]);

    // This leaves an idle connection, on which a later request would wait for ever.
    let tom = recovers.client(&lab.plane.tom);
    tom.get(CONFIG_MAPS).ok();

    relays[1].answer_new(false);
    relays.iter().for_each(Relay::stall);
    let stalled = Instant::now();
    // With the registration gone, nothing but the watches can bring word of the policy.
    lab.direct.delete(&registration).ok();
    let theirs = format!("{registrations}/kubegate-{}", cut_off.home);
    lab.direct.delete(&theirs).ok();
    lab.plane.await_admission();
    let policy = with(lab.policy(NO_PINK), json!({"spec": {"background": true}}));
    lab.direct.create(&policy).ok();

    let mut first_age = None;
    let mut in_force = None;
    eventually("both proxies have noticed", || {
        let (silence, age) = (stalled.elapsed(), sync_age(&cut_off));
        first_age = first_age.or((age > 0.0).then_some((age, silence)));
        let is_loaded = recovers.log().contains("policies=1");
        in_force = in_force.or(is_loaded.then_some(silence));
        first_age.is_some() && in_force.is_some()
    });
    let (age, silence) = first_age.unwrap();
    assert!(age > silence.as_secs_f64() - 1.0, "{age} after {silence:?}");
    assert!(
        silence.max(in_force.unwrap()) < Duration::from_secs(60),
        "{in_force:?}"
    );
    let pink = config_map("c", "pink");
    tom.get(CONFIG_MAPS).ok();
    let reply = tom.create(&pink);
    assert_mentions(reply.failed(403), &["pink is taken"]);
    eventually("the registration is restored", || {
        lab.direct.exists(&registration)
    });

    relays[1].answer_new(true);
    eventually("both follow again", || {
        [&recovers, &cut_off].map(sync_age) == [0.0; 2]
    });
}
