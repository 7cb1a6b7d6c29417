//! The engine and the API server judge the same generated requests by the same generated policies.
//!
//! The bindings warn instead of denying, so that one request shows the verdict of every policy.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::generate::Generator;
use super::print;
use crate::support::*;

/// Each has a namespace and policies of its own.
const GROUPS: usize = 14;
/// The server cuts a reply's warnings short at 4 KB.
const POLICIES: usize = 10;
const OBJECTS: usize = 10;
/// The groups from here on have a mutate rule, which leaves gaps that are not counted.
const FIRST_MUTATED: usize = 11;

#[derive(Default)]
struct Tally {
    verdicts: usize,
    denied_by_engine: usize,
    denied_by_both: usize,
    undecided: usize,
}

#[test]
fn the_api_server_gives_the_engines_verdict_or_says_that_it_cannot_tell() {
    let mut generator = Generator::seeded();
    let plane = Plane::start(&[]);
    let lab = Lab::on(&plane).proxy_only();
    let sample = lab
        .define_widgets(&json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    lab.make_administrator(&plane.tom);
    let mut documents = Vec::new();
    for group in 0..GROUPS {
        let name = format!("g{group}");
        lab.direct
            .create(&labelled(
                namespace(&name),
                "parity",
                &(group % 2).to_string(),
            ))
            .ok();
        for index in 0..POLICIES {
            documents.extend(generator.policy(&format!("p{group}-{index}"), &name));
        }
        documents.extend(
            (group >= FIRST_MUTATED).then(|| generator.mutation(&format!("m{group}"), &name)),
        );
    }
    let file = lab.files.write(
        "generated.json",
        json!({"apiVersion": "v1", "kind": "List", "items": documents}).to_string(),
    );
    let (natives, notes) = print(&[&file]);
    install_as_warnings(&lab, natives);
    let proxy = lab
        .serve()
        .set("--policies", &file)
        .set("--exception-namespace", "*")
        .start();
    let clients =
        [&plane.admin, &plane.tom].map(|user| (proxy.client(user), lab.server.client(user)));

    let mut tally = Tally::default();
    for group in 0..GROUPS {
        let widgets = collection(&sample).replace("{ns}", &format!("g{group}"));
        for index in 0..OBJECTS {
            let (proxied, direct) = &clients[generator.0.usize(..2)];
            let named = with(
                sample.clone(),
                json!({"metadata": {"name": format!("w{index}")}}),
            );
            let item = format!("{widgets}/w{index}");
            let mut compare = |method: &str, path: &str, object: &Value, old: &Value| {
                let body = if object.is_null() {
                    String::new()
                } else {
                    object.to_string()
                };
                let judged =
                    proxied.send(method, &format!("{path}?dryRun=All"), JSON, body.clone());
                assert!(judged.succeeded() || judged.code == 403, "{judged}");
                let stored = direct.send(method, path, JSON, body);
                let (message, warnings) = (
                    judged.body["message"].as_str().unwrap_or_default(),
                    stored.warnings(),
                );
                for name in (0..POLICIES).map(|index| format!("p{group}-{index}")) {
                    let by_engine = message
                        .split(|c: char| !c.is_alphanumeric() && c != '-')
                        .any(|word| word == name);
                    // A denial for errors in match conditions alone does not name its policies.
                    if message.contains("is forbidden: expression")
                        && warnings.contains(&format!("validatingpolicy.{name}'"))
                    {
                        continue;
                    }
                    let said = warnings
                        .split("Validation failed for")
                        .filter(|it| it.contains(&format!("policy.{name}'")));
                    let (undecided, decided): (Vec<_>, Vec<_>) =
                        said.partition(|it| it.contains("cannot judge this object"));
                    let by_server = !decided.is_empty();
                    let is_counted = group < FIRST_MUTATED && !is_left_out(&notes, &name);
                    let own = Value::from_iter(
                        documents
                            .iter()
                            .filter(|it| it["metadata"]["name"] == name)
                            .cloned(),
                    );
                    let case =
                        format!("{method} {object}\nold: {old}\n{own}\n{message}\n{decided:?}");
                    assert!(
                        by_engine || !by_server,
                        "only the API server denies, with {case}"
                    );
                    // Under `Ignore` it admits what it cannot tell.
                    let is_lenient = own[0]["spec"]["failurePolicy"] == "Ignore"
                        || notes.contains(&format!("Policy {name}: "));
                    let is_missed = is_counted && by_engine && !by_server && undecided.is_empty();
                    assert!(
                        !is_missed || is_lenient,
                        "only the engine denies, with {case}"
                    );
                    tally.undecided += usize::from(!undecided.is_empty() && !by_engine);
                    tally.verdicts += 1;
                    tally.denied_by_engine += usize::from(is_counted && by_engine);
                    tally.denied_by_both += usize::from(is_counted && by_server);
                }
                stored.ok()
            };
            let created = compare(
                "POST",
                &widgets,
                &filled(&named, generator.content()),
                &Value::Null,
            );
            let changed = with(
                filled(&named, generator.content()),
                json!({"metadata": {"resourceVersion": created["metadata"]["resourceVersion"]}}),
            );
            let updated = compare("PUT", &item, &changed, &created);
            if generator.one_in(3) {
                compare("DELETE", &item, &Value::Null, &updated);
            }
        }
    }
    let Tally {
        verdicts,
        denied_by_engine,
        denied_by_both,
        undecided,
    } = tally;
    let left_out: BTreeSet<_> = notes
        .lines()
        .filter(|line| line.contains("is left out") && !line.contains("may mutate"))
        .collect();
    println!(
        "{verdicts} verdicts; {denied_by_both} of the engine's {denied_by_engine} denials are native too; {undecided} good writes are undecided; {} rules left out",
        left_out.len()
    );
    assert!(
        denied_by_engine * 10 > verdicts && denied_by_engine * 2 < verdicts,
        "the cases are one-sided"
    );
    assert!(
        denied_by_both * 100 >= denied_by_engine * 90,
        "{denied_by_both} of {denied_by_engine}"
    );
    assert!(undecided * 50 < verdicts, "{undecided}");
    assert!(left_out.len() * 5 < GROUPS * POLICIES, "{left_out:#?}");
}

/// A merge patch would drop the nulls.
pub(super) fn filled(named: &Value, content: Value) -> Value {
    let mut object = with(named.clone(), json!({"metadata": content["metadata"]}));
    object["spec"] = content["spec"].clone();
    object
}

fn is_left_out(notes: &str, policy: &str) -> bool {
    notes
        .lines()
        .any(|line| line.contains(&format!("Policy {policy}: ")) && line.contains(" is left out"))
}

/// Returns once the server enforces them all.
pub(super) fn install_as_warnings(lab: &Lab, natives: Vec<Value>) {
    const NATIVES: &str = "/apis/admissionregistration.k8s.io/v1";
    let last = lab
        .files
        .write("last.json", lab.policy(NO_PINK).to_string());
    let (bindings, policies): (Vec<_>, Vec<_>) = natives
        .into_iter()
        .partition(|object| object["kind"] != "ValidatingAdmissionPolicy");
    let post = |object: &Value| {
        let plural = collection(object).rsplit('/').next().unwrap().to_owned();
        lab.direct.post(&format!("{NATIVES}/{plural}"), object).ok();
    };
    policies.iter().for_each(post);
    for binding in bindings {
        // Spares the server the policies of the other groups.
        let name = binding["metadata"]["name"].as_str().unwrap();
        let (group, _) = name.rsplit_once(".p").unwrap().1.split_once('-').unwrap();
        let own = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": format!("g{group}")}}});
        post(&with(
            binding.clone(),
            json!({"spec": {"validationActions": ["Warn"], "matchResources": own}}),
        ));
    }
    print(&[&last]).0.iter().for_each(post);
    eventually("the last policy is enforced", || {
        super::denies(&lab.direct, &config_map("c", "pink"))
    });
}
