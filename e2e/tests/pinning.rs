//! What is committed is what was judged, even if the object changes in between.
//!
//! The rules call a service while they judge, which lets a test make its change at just that point.
//! The proxy runs alone, or the webhook would judge that change too.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::*;

type Change = Box<dyn FnMut() + Send>;
type Write = fn(&Client, &Value) -> Reply;

struct Race {
    proxy: Proxy,
    client: Client,
    direct: Client,
    change: Arc<Mutex<Option<Change>>>,
    service: Stub,
}

const VERSION: &str = r#"{{ request.oldObject.metadata.resourceVersion || `"0"` }}"#;

impl Race {
    /// Nothing may touch an object labelled `state: locked`, nor create one named `gone`.
    fn new(lab: &Lab) -> Self {
        let change: Arc<Mutex<Option<Change>>> = Arc::default();
        let pending = change.clone();
        let service = Stub::http(move |_| {
            if let Some(change) = pending.lock().unwrap().as_mut() {
                change();
            }
            Answer::Json(200, json!(true))
        });
        let rules = [
            deny_when(
                "locked",
                "{kinds: [ConfigMap, Service]}",
                "called && request.oldObject.metadata.labels.state == 'locked'",
            ),
            // A request makes the same call only once, so each version of the object has its own.
            format!(
                "  context: [{{name: called, apiCall: {{service: {{url: '{}{VERSION}'}}}}}}]",
                service.url()
            ),
            deny_when(
                "stay-gone",
                "{kinds: [ConfigMap, Service], names: [gone], operations: [CREATE]}",
                "`true`",
            ),
        ];
        let proxy = lab
            .serve()
            .rules(&rules.concat())
            .set("--allow-service-url", &service.url())
            .start();
        Self {
            client: proxy.client(&lab.plane.tom),
            direct: lab.direct.clone(),
            proxy,
            change,
            service,
        }
    }

    fn at_each_judgement(&self, mut change: impl FnMut(&Client) + Send + 'static) {
        let direct = self.direct.clone();
        *self.change.lock().unwrap() = Some(Box::new(move || change(&direct)));
    }

    fn at_next_judgement(&self, change: impl FnOnce(&Client) -> Reply + Send + 'static) {
        let mut change = Some(change);
        self.at_each_judgement(move |direct| drop(change.take().map(|change| change(direct).ok())));
    }

    fn label_at_next_judgement(&self, object: &Value, state: &str) {
        let (stored, patch) = (path(object), labelled(json!({}), "state", state));
        self.at_next_judgement(move |direct| direct.merge(&stored, &patch));
    }
}

#[test]
fn an_update_is_judged_again_when_its_object_changes() {
    let lab = Lab::new().proxy_only();
    let race = Race::new(&lab);
    for form in Form::UPDATES {
        let name = form.name("locked");
        let object = lab.direct.create(&config_map(&name, "blue")).ok();
        race.label_at_next_judgement(&object, "locked");
        form.write(&race.client, &name, "green").denied_by("locked");
        assert_eq!(
            lab.direct.get(&path(&object)).ok()["data"]["color"],
            "blue",
            "{form:?}"
        );

        let name = form.name("open");
        let object = lab.direct.create(&config_map(&name, "blue")).ok();
        race.label_at_next_judgement(&object, "open");
        assert_eq!(
            form.write(&race.client, &name, "green").ok()["data"]["color"],
            "green",
            "{form:?}"
        );
    }
}

#[test]
fn a_version_that_the_caller_set_is_not_retried_but_an_empty_one_is() {
    let lab = Lab::new().proxy_only();
    let race = Race::new(&lab);
    let object = lab.direct.create(&config_map("c", "blue")).ok();
    let versioned = |version: &Value| {
        let mut changed = config_map("c", "green");
        changed["metadata"]["resourceVersion"] = version.clone();
        changed
    };
    race.label_at_next_judgement(&object, "open");
    race.client
        .put(&versioned(&object["metadata"]["resourceVersion"]))
        .failed(409);
    for unset in [json!("0"), json!(""), json!(null)] {
        race.label_at_next_judgement(&object, "open");
        race.client.put(&versioned(&unset)).ok();
        race.label_at_next_judgement(&object, "locked");
        race.client.put(&versioned(&unset)).denied_by("locked");
        lab.direct.put(&config_map("c", "blue")).ok();
    }
}

#[test]
fn an_object_that_never_stops_changing_ends_in_a_conflict() {
    let lab = Lab::new().proxy_only();
    let race = Race::new(&lab);
    let stored = path(&lab.direct.create(&config_map("c", "blue")).ok());
    let (target, mut round) = (stored.clone(), 0);
    race.at_each_judgement(move |direct| {
        round += 1;
        direct
            .merge(&target, &json!({"data": {"round": round.to_string()}}))
            .ok();
    });
    Form::MergePatch
        .write(&race.client, "c", "green")
        .failed(409);
    assert!(race.service.requests().len() > 1);
    assert_eq!(lab.direct.get(&stored).ok()["data"]["color"], "blue");
}

#[test]
fn a_write_judged_as_an_update_does_not_create() {
    let lab = Lab::new().proxy_only();
    let race = Race::new(&lab);
    let writes: [(Value, Write); 2] = [
        (config_map("gone", "blue"), Client::apply),
        (service("gone"), Client::put),
    ];
    for (object, write) in writes {
        let stored = path(&lab.direct.create(&object).ok());
        race.at_next_judgement(move |direct| direct.delete(&stored));
        write(&race.client, &labelled(object.clone(), "tier", "web")).denied_by("stay-gone");
        assert!(!lab.direct.exists(&path(&object)));
    }
}

#[test]
fn a_write_judged_as_a_create_does_not_update() {
    let lab = Lab::new().proxy_only();
    let race = Race::new(&lab);
    let writes: [(Value, Write); 2] = [
        (config_map("c", "blue"), Client::apply),
        (service("s"), Client::put),
    ];
    for (object, write) in writes {
        let rival = labelled(object.clone(), "state", "locked");
        race.at_next_judgement(move |direct| direct.create(&rival));
        write(&race.client, &labelled(object.clone(), "tier", "web")).denied_by("locked");
        assert_eq!(
            lab.direct.get(&path(&object)).ok()["metadata"]["labels"],
            json!({"state": "locked"})
        );
    }
}

#[test]
fn a_delete_is_judged_again_when_its_object_changes() {
    let lab = Lab::new().proxy_only();
    let race = Race::new(&lab);
    for (name, target) in [
        ("one", "/one"),
        ("all", "?fieldSelector=metadata.name%3Dall"),
    ] {
        let object = lab.direct.create(&config_map(name, "blue")).ok();
        race.label_at_next_judgement(&object, "locked");
        race.client
            .delete(&format!("{CONFIG_MAPS}{target}"))
            .denied_by("locked");
        assert!(lab.direct.exists(&path(&object)));
    }
}

#[test]
fn a_collection_delete_spares_an_object_that_arrived_after_judgement() {
    let lab = Lab::new().proxy_only();
    let race = Race::new(&lab);
    let judged = lab.direct.create(&config_map("judged", "blue")).ok();
    race.at_next_judgement(|direct| {
        direct.create(&labelled(config_map("late", "blue"), "state", "locked"))
    });
    race.client.delete(CONFIG_MAPS).ok();
    assert!(!lab.direct.exists(&path(&judged)));
    assert!(lab.direct.exists(&format!("{CONFIG_MAPS}/late")));
}

#[test]
fn shutdown_lets_a_write_that_is_being_judged_finish() {
    let lab = Lab::new().proxy_only();
    let mut race = Race::new(&lab);
    let (release, held) = std::sync::mpsc::channel::<()>();
    race.at_each_judgement(move |_| held.recv().unwrap_or_default());
    let client = race.client.clone();
    let write = std::thread::spawn(move || client.create(&config_map("c", "blue")));
    eventually("the write is being judged", || {
        !race.service.requests().is_empty()
    });
    race.proxy.terminate();
    eventually("it stops being ready", || {
        race.proxy.admin("/readyz") != Some(200)
    });
    drop(release);
    assert_eq!(
        write.join().unwrap().ok(),
        lab.direct.get(&format!("{CONFIG_MAPS}/c")).ok()
    );
    assert!(race.proxy.exit_status().success());
}
