//! Things break while writers run. No violating object is stored, and no acknowledged write is
//! lost or made twice.

use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const MAX_WRITES: usize = 20_000;

/// Counts the writes that succeeded.
struct Progress(Mutex<Vec<String>>);

impl Progress {
    fn await_more(&self) {
        let count = || self.0.lock().unwrap().len();
        let before = count();
        eventually("more writes succeed", || count() >= before + 10);
    }
}

struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Every third write violates the policy.
fn data(number: usize) -> Value {
    let color = if number.is_multiple_of(3) {
        "pink"
    } else {
        "blue"
    };
    json!({"color": color, format!("w{number}"): ""})
}

/// The name is generated, so that a create which is sent twice is stored twice.
fn create(number: usize) -> String {
    json!({"metadata": {"generateName": "c-"}, "data": data(number)}).to_string()
}

/// Runs `fault` while each client creates and patches, well and badly, then checks what is stored.
fn survive(lab: &Lab, clients: Vec<Client>, fault: impl FnOnce(&Progress)) {
    let (stopped, serial) = (AtomicBool::new(false), AtomicUsize::new(0));
    let progress = Progress(Mutex::default());
    lab.direct.create(&config_map("shared", "blue")).ok();
    let write = |client: &Client, number: usize| {
        let shared = format!("{CONFIG_MAPS}/shared");
        let reply = match number % 2 {
            0 => client.try_send("POST", CONFIG_MAPS, JSON, create(number)),
            _ => client.try_send(
                "PATCH",
                &shared,
                MERGE,
                json!({"data": data(number)}).to_string(),
            ),
        };
        if reply.is_ok_and(|reply| reply.succeeded()) {
            progress.0.lock().unwrap().push(format!("w{number}"));
        }
    };
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        for client in clients {
            let (stopped, serial, write) = (&stopped, &serial, &write);
            scope.spawn(move || {
                while !stopped.load(Ordering::Relaxed)
                    && serial.load(Ordering::Relaxed) < MAX_WRITES
                {
                    write(&client, serial.fetch_add(1, Ordering::Relaxed));
                    std::thread::sleep(Duration::from_millis(25));
                }
            });
        }
        progress.await_more();
        fault(&progress);
        progress.await_more();
    });
    let list = lab.server.client(&lab.plane.admin).get(CONFIG_MAPS).ok();
    let objects = list["items"].as_array().unwrap().iter();
    let keys = objects.flat_map(|object| object["data"].as_object().unwrap().keys());
    let mut stored: Vec<usize> = keys
        .filter_map(|key| key.strip_prefix('w')?.parse().ok())
        .collect();
    stored.sort_unstable();
    assert!(
        stored.iter().all(|number| number % 3 != 0),
        "a violating write was stored"
    );
    assert!(
        stored.windows(2).all(|pair| pair[0] != pair[1]),
        "a write was made twice"
    );
    for id in progress.0.into_inner().unwrap() {
        assert!(
            stored.iter().any(|number| id == format!("w{number}")),
            "{id} was lost"
        );
    }
}

fn writers(lab: &Lab, proxy: &Proxy) -> Vec<Client> {
    lab.developers().map(|user| proxy.client(user)).into()
}

/// A policy that goes straight to the server reaches the proxy only through its watch.
fn assert_follows_policies(lab: &Lab, proxy: &Proxy, kind: &str) {
    let rules = deny_when("late", &format!("{{kinds: [{kind}]}}"), "`true`");
    let policy = with(
        lab.policy(&rules),
        json!({"metadata": {"name": kind.to_lowercase()}}),
    );
    eventually("the policy is stored", || {
        lab.server
            .client(&lab.plane.admin)
            .create(&policy)
            .succeeded()
    });
    let object = named("v1", kind, "late");
    let dry = format!("{}?dryRun=All", collection(&object));
    eventually("it is in force", || {
        proxy
            .client(&lab.plane.admin)
            .post(&dry, &object)
            .to_string()
            .contains("late: ")
    });
}

#[test]
fn the_api_server_restarts_and_a_watch_expires() {
    let plane = Plane::start(&[]);
    plane.install_crds();
    let lab = Lab::on(&plane).with_client_certificates();
    lab.direct.create(&lab.policy(NO_PINK)).ok();
    let proxy = lab.serve().start();
    survive(&lab, writers(&lab, &proxy), |progress| {
        // A changed definition gets a new watch cache, to which the old watch's version is too old.
        let definition =
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/clusterpolicies.kyverno.io";
        lab.direct
            .merge(
                definition,
                &json!({"spec": {"names": {"categories": ["changed"]}}}),
            )
            .ok();
        assert_follows_policies(&lab, &proxy, "Secret");
        plane.restart_api_server();
        progress.await_more();
        assert_follows_policies(&lab, &proxy, "ServiceAccount");
    });
}

#[test]
fn the_leader_is_killed_and_another_drains() {
    let lab = Lab::new().with_client_certificates();
    let home = lab.home();
    let replica = || lab.serve().set("--namespace", &home).rules(NO_PINK).start();
    let killed = replica();
    killed.logged(&["this replica leads"]);
    let (mut drained, survivor) = (replica(), replica());
    let clients = [&killed, &drained, &survivor]
        .into_iter()
        .flat_map(|proxy| writers(&lab, proxy))
        .collect();
    survive(&lab, clients, |progress| {
        drop(killed);
        progress.await_more();
        drained.terminate();
        assert!(drained.exit_status().success());
    });
}

#[test]
fn a_lookup_hangs() {
    let lab = Lab::new().with_client_certificates();
    let mut service = Relay::to(free_port());
    service.swallow();
    let url = format!("http://127.0.0.1:{}", service.port);
    let hanging = format!(
        "{}  context: [{{name: answer, apiCall: {{service: {{url: '{url}'}}}}}}]\n",
        deny_when("asks", "{kinds: [Secret]}", "answer.no")
    );
    let proxy = lab
        .serve()
        .rules(&format!("{NO_PINK}{hanging}"))
        .set("--allow-service-url", &url)
        .start();
    survive(&lab, writers(&lab, &proxy), |progress| {
        std::thread::scope(|scope| {
            // More of them than the proxy has worker threads.
            let ask = || {
                proxy
                    .client(&lab.plane.tom)
                    .create(&named("v1", "Secret", "s"))
            };
            let waiting: Vec<_> = (0..32).map(|_| scope.spawn(ask)).collect();
            progress.await_more();
            assert!(waiting.iter().any(|request| !request.is_finished()));
            for request in waiting {
                assert_mentions(request.join().unwrap().failed(403), &["no answer"]);
            }
        });
    });
}

#[test]
fn our_certificate_and_our_token_rotate() {
    let lab = Lab::new().with_client_certificates();
    let [old, new] = ["old", "new"].map(|name| lab.service_account(name));
    lab.make_administrator(&old);
    lab.make_administrator(&new);
    let token = |user: &User| lab.files.write("token", user.token.as_ref().unwrap());
    let certificate = || {
        let pair = lab.plane.authority.serving();
        [
            lab.files.write("tls.crt", pair.certificate),
            lab.files.write("tls.key", pair.key),
        ]
    };
    let mut kubeconfig = lab.server.kubeconfig(&old);
    kubeconfig["users"][0]["user"] = json!({"tokenFile": token(&old)});
    let [crt, key] = certificate();
    let serve = lab.serve().by_hand().rules(NO_PINK).kubeconfig(&kubeconfig);
    let proxy = serve.set("--tls-cert", &crt).set("--tls-key", &key).start();
    // Only a certificate user's writes depend on our token.
    survive(&lab, vec![proxy.client(&lab.plane.carol)], |_| {
        certificate();
        token(&new);
        proxy.logged(&["reloaded --tls-cert"]);
        let grant = named(
            "rbac.authorization.k8s.io/v1",
            "ClusterRoleBinding",
            &old.name,
        );
        lab.direct.delete(&path(&grant)).ok();
        let revoked = lab.server.client(&old);
        eventually("the old token is useless", || {
            !revoked.get(CONFIG_MAPS).succeeded()
        });
    });
}

#[test]
fn clients_hang_up_mid_write() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(NO_PINK);
    survive(&lab, writers(&lab, &proxy), |_| {
        // Ever later, so that some go during the preview and some during the commit.
        for delay in 0..60 {
            let number = 3 * MAX_WRITES + delay;
            let mut stream = proxy.begin_post(&lab.plane.tom, CONFIG_MAPS, create(number).len());
            stream.write_all(create(number).as_bytes()).unwrap();
            std::thread::sleep(Duration::from_millis(delay as u64));
        }
    });
}
