//! The peak memory of `kubegate scan`, where every Pod fails and so leaves something to keep.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::{Value, json};

use crate::support::{Lab, PODS, Plane, named, with};
use crate::{Settings, workload};

const POLICIES: &str = include_str!("../policies/pod-security.yaml");
const LIMIT_MEBIBYTES: f64 = 100.0;
/// Half of them name a ReplicaSet, and the others are their own top owners.
const PODS_IN_A_BATCH: usize = 10;
const WRITERS: usize = 8;

pub(crate) fn run(settings: &Settings) {
    let plane = Plane::start(&["--audit-log-path="]);
    let lab = Lab::on(&plane);
    let batches = settings.objects.get().div_ceil(PODS_IN_A_BATCH);
    std::thread::scope(|scope| {
        for first in 0..WRITERS {
            let (server, admin) = (&lab.server, &plane.admin);
            scope.spawn(move || {
                let client = server.client(admin);
                for batch in (first..batches).step_by(WRITERS) {
                    store_batch(&client, &format!("app-{batch}"));
                }
            });
        }
    });
    let kubeconfig = lab.server.kubeconfig(&plane.admin).to_string();
    let kubeconfig = lab.files.write("scan.kubeconfig", kubeconfig);
    let policies = lab.files.write("scan.yaml", POLICIES);

    let started = Instant::now();
    let mut child = Command::new(&settings.binary)
        .env_clear()
        .args([
            "scan",
            &policies,
            "-A",
            "--no-default-exclusions",
            "-v",
            "-o",
            "json",
            "--kubeconfig",
            &kubeconfig,
        ])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // The peak is read while the process lives: it cannot end before a full pipe is drained.
    let (status, mut peak) = (format!("/proc/{}/status", child.id()), 0.0_f64);
    let (mut pipe, mut out) = (child.stdout.take().unwrap(), Vec::new());
    while pipe.by_ref().take(16 << 10).read_to_end(&mut out).unwrap() > 0 {
        let status = std::fs::read_to_string(&status).unwrap();
        if let Some((_, rest)) = status.split_once("VmHWM:") {
            let kibibytes: f64 = rest.split_whitespace().next().unwrap().parse().unwrap();
            peak = peak.max(kibibytes / 1024.0);
        }
    }
    assert_eq!(child.wait().unwrap().code(), Some(1));
    let seconds = started.elapsed().as_secs_f64();
    let summary = serde_json::from_slice::<Value>(&out).unwrap()["summary"].take();
    assert_eq!(summary["objects"], batches * (PODS_IN_A_BATCH + 1));
    assert_eq!(
        summary["failingOwners"],
        batches * (PODS_IN_A_BATCH / 2 + 1)
    );
    println!("\nPeak memory of `scan --verbose`, with {summary}");
    println!("{peak:7.1} MiB  in {seconds:.1} s");
    assert!(peak > 0.0, "too few objects to measure");
    assert!(peak < LIMIT_MEBIBYTES, "the limit is {LIMIT_MEBIBYTES} MiB");
}

fn store_batch(client: &crate::support::Client, name: &str) {
    let breach = json!({"spec": {"template": {"spec": {"hostPID": true}}}});
    let set = with(workload::deployment(name), breach);
    let set = client
        .create(&with(set, json!({"kind": "ReplicaSet"})))
        .ok();
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": set["metadata"]["uid"], "controller": true});
    for number in 0..PODS_IN_A_BATCH {
        let pod = named("v1", "Pod", &format!("{name}-{number}"));
        let owners = (number % 2 == 0).then_some([&owner]);
        let pod = with(pod, json!({"metadata": {"ownerReferences": owners}}));
        client
            .post(PODS, &with(pod, set["spec"]["template"].clone()))
            .ok();
    }
}
