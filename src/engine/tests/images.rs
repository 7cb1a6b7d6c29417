//! What rules make of the verifier's findings. The end-to-end tests have the real verifier.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use super::cel_policies::document;
use super::*;
use crate::k8s::image::Image;
use crate::k8s::image::registries::{Contents, Logins, Registries, RegistryError};
use crate::k8s::image::signatures::*;

static DIGEST: LazyLock<String> = LazyLock::new(|| format!("sha256:{}", "ab".repeat(32)));
static DEFAULTS: LazyLock<RegistryDefaults> = LazyLock::new(|| RegistryDefaults {
    namespace: "home".into(),
    secrets: vec!["pull".into()],
    logins: Logins::default(),
});
static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Signatures by repository, each with its `key` or `subject`. The host `down.io` does not answer.
#[derive(Default)]
pub(super) struct Shelf {
    signatures: Value,
    /// What a cache holds, if there is one.
    cached: Option<Value>,
    fetches: Cell<usize>,
    logins: RefCell<Vec<String>>,
}

impl Shelf {
    fn reach(&self, image: &Image, logins: &Logins) -> Result<(), RegistryError> {
        let names = logins.0.iter().map(|it| String::from_utf8_lossy(it).into());
        self.logins.replace(names.collect());
        match (&*image.registry, &*image.name) {
            ("down.io", _) => Err(RegistryError::Unavailable("no answer".into())),
            (_, "absent") => Err(RegistryError::Failed("not found".into())),
            _ => Ok(()),
        }
    }
}

impl ImageLookups for Shelf {
    fn digest(&self, image: &Image, logins: &Logins) -> Result<String, RegistryError> {
        self.reach(image, logins).map(|()| DIGEST.clone())
    }

    fn contents(&self, _: &Image, _: &Logins) -> Result<Arc<Contents>, RegistryError> {
        let config = json!({"config": {"User": "*"}});
        Ok(Arc::new(Contents {
            manifest: json!({}),
            config,
            index: Value::Null,
        }))
    }

    fn findings(
        &self,
        asked: &Verification,
        logins: &Logins,
        max_age: Option<Duration>,
    ) -> Result<Arc<Findings>, RegistryError> {
        self.reach(&asked.image, logins)?;
        let (all, read_at) = match self.cached.as_ref().filter(|_| max_age.is_none()) {
            Some(cached) => (cached, *STARTED - Duration::from_millis(1)),
            None => {
                self.fetches.update(|it| it + 1);
                (&self.signatures, *STARTED)
            }
        };
        let key = match &asked.trust {
            SignatureTrust::Cosign(
                _,
                CosignTrust {
                    signer: Signer::Key(pem),
                    ..
                },
            ) => pem.split(' ').nth(1),
            _ => None,
        };
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let finding = |it: &Value| Finding {
            name: "layer".into(),
            outcome: match it["key"].as_str() == key {
                false => Err("it was made with another key".into()),
                true => Ok(Signed {
                    identity: Identity {
                        subjects: text(&it["subject"]).into_iter().collect(),
                        issuer: text(&it["issuer"]).unwrap_or_default(),
                        extensions: BTreeMap::new(),
                    },
                    annotations: text(&it["stage"])
                        .map(|it| ("stage".into(), it))
                        .into_iter()
                        .collect(),
                    payload: json!({"predicate": it["predicate"]}),
                    expires: None,
                }),
            },
        };
        let listed = all[&asked.image.name].as_array().into_iter().flatten();
        let wanted = listed.filter(|it| text(&it["type"]) == asked.attestation);
        Ok(Arc::new(Findings {
            read_at,
            signatures: wanted.map(finding).collect(),
            hint: None,
        }))
    }

    fn started(&self) -> Instant {
        *STARTED
    }

    fn registries(&self) -> &dyn Registries {
        panic!("no test here verifies a manifest")
    }

    fn defaults(&self) -> &RegistryDefaults {
        &DEFAULTS
    }
}

fn world(signatures: &str) -> World {
    let registry = Shelf {
        signatures: parse(signatures),
        ..Shelf::default()
    };
    World {
        registry,
        ..World::default()
    }
}

/// `KEY(a)` stands for an attestor entry, and `SIGNED` for a set of that one.
fn expand(text: &str) -> String {
    let text = text.replace("SIGNED", "attestors: [{entries: [KEY(a)]}]");
    let key = regex::Regex::new(r"KEY\((\w)\)").unwrap();
    let text = key.replace_all(&text, "{keys: {publicKeys: '-----BEGIN $1'}}");
    text.replace("@D", &format!("@{}", *DIGEST))
}

fn verifying(spec: &str, entry: &str) -> Value {
    let references = if entry.contains("imageReferences") {
        ""
    } else {
        "imageReferences: ['*.io/*'],"
    };
    let rule = format!(
        "{{match: {{resources: {{kinds: [Pod]}}}}, verifyImages: [{{{references} {entry}}}]}}"
    );
    policy_with(spec, &[&expand(&rule)])
}

fn pod(metadata: &str, image: &str) -> String {
    expand(&format!(
        "{{metadata: {{{metadata}}}, spec: {{containers: [{{name: c, image: '{image}'}}]}}}}"
    ))
}

/// The statuses, each with `!` if it blocks, then the image as it is left and the messages.
fn admit(world: &World, documents: &[Value], mut request: Request) -> String {
    let set = set(documents);
    let selection = set.select(request.target());
    mutate(&selection, &mut request, world);
    let results = validate(&selection, &request, world);
    let mark =
        |it: &RuleResult| format!("{}{}", it.status.as_str(), if it.blocks { "!" } else { "" });
    let marks = Vec::from_iter(results.iter().map(mark)).join(" ");
    let messages = Vec::from_iter(results.iter().map(|it| &*it.message)).join(" ");
    let image = request.object()["spec"]["containers"][0]["image"]
        .as_str()
        .unwrap();
    format!("{marks} {image} {messages}").replace(&*DIGEST, "D")
}

/// Each row is an entry, an image, the start of what `admit` gives, and a part of the rest.
fn table(world: &World, make: impl Fn(&str) -> Value, rows: &str) {
    for row in rows.trim().lines() {
        let [entry, image, start, part] = Vec::from_iter(row.trim().split(" ; "))[..] else {
            panic!("{row}");
        };
        let metadata = "labels: {any: '*', all: '.*', team: web}";
        let found = admit(world, &[make(entry)], create("Pod", &pod(metadata, image)));
        assert!(
            found.trim_start().starts_with(start) && found.contains(part),
            "{row}\n{found}"
        );
    }
}

#[test]
fn which_images_are_verified_and_pinned() {
    table(&world("{good: [{key: a}]}"), |entry| verifying("{}", entry), "
        SIGNED ; r.io/good ; pass r.io/good:latest@D ; verified image signatures
        SIGNED ; good:1 ; pass docker.io/good:1@D ; verified
        SIGNED ; r.io/bad:1 ; fail! ; failed to verify image r.io/bad:1@D: .attestors[0].entries[0].keys: no signatures found
        SIGNED ; r.io/absent:1 ; fail! r.io/absent:1 ; not found
        SIGNED ; r.org/bad:1 ; r.org/bad:1 ; bad
        SIGNED ; r.io/Bad ; fail! ; bad image
        SIGNED, imageReferences: ['r.io/bad:*'] ; r.io/bad:1@D ; fail! ; no signatures
        SIGNED, imageReferences: ['r.io/bad:*'] ; r.io/bad@D ; fail! ; no signatures
        SIGNED, imageReferences: ['r.io/bad:1'] ; r.io/bad:1 ; fail! ; no signatures
        SIGNED, imageReferences: ['r.io/bad@*'] ; r.io/bad:1@D ; fail! ; no signatures
        SIGNED, skipImageReferences: ['r.io/bad*'] ; r.io/bad:1 ; skip r.io/bad:1@D ; skipping
        SIGNED, skipImageReferences: ['r.io/bad:1'] ; r.io/bad:1 ; skip r.io/bad:1 s ; skipping
        SIGNED, skipImageReferences: ['r.io/bad:1'] ; r.io/bad:1@D ; fail! ; no signatures
        SIGNED, mutateDigest: false ; r.io/good:1 ; fail! ; missing digest for r.io/good:1
        SIGNED, mutateDigest: false, verifyDigest: false ; r.io/good:1 ; pass r.io/good:1 v ; verified
        SIGNED, mutateDigest: false, failureAction: Audit ; r.io/bad@D ; fail r ; no signatures
        key: '-----BEGIN a' ; r.io/good:1 ; pass ; verified
        key: 'k8s://home/key' ; r.io/good:1 ; pass ; verified
        key: 'k8s://home/none' ; r.io/good:1 ; fail! ; Secret home/none does not exist
        type: Cosign ; r.io/bad:1 ; pass r.io/bad:1@D ; accepted");
}

#[test]
fn an_outage_follows_the_failure_policy_unless_a_pass_is_required() {
    table(
        &world("{}"),
        |entry| verifying("{failurePolicy: Ignore}", entry),
        "
        SIGNED ; down.io/a@D ; error! ; no answer
        SIGNED, required: false ; down.io/a:1 ; error! ; no answer
        SIGNED, required: false ; down.io/a@D ; error d ; no answer
        SIGNED, required: false, verifyDigest: false ; down.io/a:1 ; error d ; no answer
        SIGNED, required: false, verifyDigest: false ; r.io/a:1 ; fail! ; no signatures",
    );
}

#[test]
fn one_signature_satisfies_a_whole_entry() {
    let world = world(
        "{
        ab: [{key: a}, {key: x}, {key: b}], aa: [{key: a}, {key: a}],
        split: [{subject: ci/web, issuer: i}, {subject: guest, issuer: i, stage: prod}],
        whole: [{subject: ci/web, issuer: i, stage: prod}], nameless: [{issuer: i}]}",
    );
    let make = |set: &str| {
        let set = set
            .replace("LESS", "roots: r, issuer: i")
            .replace("LABELS", "request.object.metadata.labels");
        verifying("{}", &format!("attestors: [{{{set}}}]"))
    };
    table(&world, make, "
        entries: [KEY(a), KEY(b)] ; r.io/ab ; pass ; verified
        entries: [KEY(a), KEY(b)] ; r.io/aa ; fail! ; another key (1 of the 2 needed
        count: 1, entries: [KEY(c), {attestor: {entries: [KEY(a), KEY(b)]}}] ; r.io/ab ; pass ; verified
        entries: [{keys: {publicKeys: '-----BEGIN a -----BEGIN b'}}] ; r.io/aa ; fail! ; 1 of the 2
        count: 1, entries: [{keys: {publicKeys: '-----BEGIN c -----BEGIN a'}}] ; r.io/aa ; pass ; verified
        entries: [{annotations: {stage: prod}, attestor: {entries: [KEY(a)]}}] ; r.io/aa ; fail! ; annotation stage
        entries: [{annotations: {stage: prod}, keyless: {LESS, subject: 'ci/*'}}] ; r.io/whole ; pass ; verified
        entries: [{annotations: {stage: prod}, keyless: {LESS, subject: 'ci/*'}}] ; r.io/split ; fail! ; subject \"guest\"
        entries: [{keyless: {LESS, subject: '*'}}] ; r.io/nameless ; fail! ; not one that the policy names
        entries: [{keyless: {LESS, subject: other, subjectRegExp: 'i/w'}}] ; r.io/whole ; pass ; verified
        entries: [{keyless: {LESS, subject: '*', issuerRegExp: j}}] ; r.io/whole ; fail! ; issuer \"i\"
        entries: [{keyless: {LESS, subject: '*', additionalExtensions: {githubWorkflowRef: '*'}}}] ; r.io/whole ; fail! ; 57264.1.6
        entries: [{keyless: {LESS, subject: '*/{{ LABELS.team }}'}}] ; r.io/whole ; pass ; verified
        entries: [{keyless: {LESS, subject: 'ci/{{ LABELS.any }}'}}] ; r.io/whole ; fail! ; not one
        entries: [{keyless: {LESS, subjectRegExp: '{{ LABELS.all }}'}}] ; r.io/whole ; fail! ; not one
        entries: [{keyless: {LESS, subjectRegExp: \"{{ LABELS.none || '' }}\"}}] ; r.io/whole ; fail! ; is empty
        entries: [{keyless: {subject: '*', issuer: i, roots: \"{{ LABELS.none || '' }}\"}}] ; r.io/whole ; fail! ; is empty");
}

#[test]
fn a_predicate_is_data_and_every_statement_of_a_signer_counts() {
    let world = world(
        "{
        clean: [{key: a, type: s, predicate: {found: 0}}, {key: x, type: s, predicate: {found: 9}}],
        both: [{key: a, type: s, predicate: {found: 0}}, {key: a, type: s, predicate: {found: 9}}],
        other: [{key: a, type: t, predicate: {found: 0}}], bare: [{key: a, type: s, predicate: {}}],
        sly: [{key: a, type: s, predicate: {found: '*', request: {name: y}, image: {name: y}}}]}",
    );
    let make = |test: &str| {
        let (place, test) = test.split_once(' ').unwrap();
        let [key, operator, value] = Vec::from_iter(test.split(' '))[..] else {
            panic!("{test}")
        };
        let all = format!(
            "{{all: [{{key: '{{{{ {key} }}}}', operator: {operator}, value: {value}, message: unmet}}]}}"
        );
        verifying("{}", &match place {
            "if" => format!("attestations: [{{type: s, SIGNED, conditions: [{all}]}}]"),
            _ => format!("attestations: [{{name: scan, type: s, SIGNED}}], validate: {{message: no, deny: {{conditions: {all}}}}}").replace("message: no,", "message: 'no',"),
        })
    };
    table(
        &world,
        make,
        "
        if found Equals 0 ; r.io/clean ; pass ; verified image attestations
        if found Equals 0 ; r.io/both ; fail! ; attestation checks failed for s: unmet
        if found Equals 0 ; r.io/other ; fail! ; no attestations of type s found
        if found Equals 0 ; r.io/bare ; fail! ; attestation checks failed
        if found AnyIn [none] ; r.io/sly ; fail! ; unmet
        if request.name Equals x ; r.io/sly ; pass ; verified
        if image.name Equals sly ; r.io/sly ; pass ; verified
        deny scan.found GreaterThan 0 ; r.io/clean ; pass ; verified
        deny scan.found GreaterThan 0 ; r.io/both ; fail! ; are denied: no: unmet",
    );
}

#[test]
fn what_is_cached_may_pass_an_image_and_never_denies_one() {
    let mut world = world("{a: [{key: a}]}");
    let two = "attestors: [{count: 1, entries: [KEY(b), KEY(a)]}]";
    for (cached, entry, fetches) in [
        ("{a: [{key: a}]}", two, 0),
        ("{}", "SIGNED", 1),
        ("{a: [{key: a}]}", "SIGNED, useCache: false", 1),
    ] {
        world.registry.cached = Some(parse(cached));
        let found = admit(
            &world,
            &[verifying("{}", entry)],
            create("Pod", &pod("", "r.io/a@D")),
        );
        assert!(found.starts_with("pass"), "{found}");
        assert_eq!(world.registry.fetches.take(), fetches, "{cached} {entry}");
    }
    world.registry.cached = Some(json!({}));
    let spec = "validations: [ALL(BY([attestors.a]) == 0)END], validationConfigurations: {required: false}";
    let found = admit(
        &world,
        &[image_policy("ImageValidatingPolicy", spec)],
        create("Pod", &pod("", "r.io/a@D")),
    );
    assert!(found.starts_with("fail!"), "{found}");
}

#[test]
fn an_unchanged_image_is_judged_again_unless_that_would_only_block_a_controller() {
    let mut policy = verifying("{}", "SIGNED");
    policy["spec"]["rules"][0]["match"]["resources"]["selector"] = parse("{matchLabels: {a: b}}");
    let (labelled, owned) = (
        "labels: {a: b}",
        "labels: {a: b}, ownerReferences: [{controller: true}]",
    );
    for (old, new, image, expected) in [
        (labelled, labelled, "r.io/a@D", "fail!"),
        (labelled, owned, "r.io/a@D", "fail!"),
        (owned, owned, "r.io/a@D", "skip"),
        (owned, owned, "r.io/b@D", "fail!"),
        (
            "labels: {a: b}, deletionTimestamp: now",
            labelled,
            "r.io/a@D",
            "skip",
        ),
        (
            "ownerReferences: [{controller: true}]",
            owned,
            "r.io/a@D",
            "fail!",
        ),
    ] {
        let request = update("Pod", &pod(old, "r.io/a@D"), &pod(new, image));
        let found = admit(&world("{}"), std::slice::from_ref(&policy), request);
        assert!(found.starts_with(expected), "{old} {new} {image}: {found}");
    }
}

#[test]
fn pinning_comes_after_every_other_mutation() {
    let mut mirror = policy(
        "mutate: {patchesJson6902: '[{op: replace, path: /spec/containers/0/image, value: m.io/a}]'}",
    );
    mirror["metadata"]["name"] = "z".into();
    let found = admit(
        &world("{a: [{key: a}]}"),
        &[verifying("{}", "SIGNED"), mirror],
        create("Pod", &pod("", "r.io/b")),
    );
    assert!(found.starts_with("pass m.io/a:latest@D"), "{found}");
}

#[test]
fn a_pod_and_a_namespaced_policy_reach_only_their_own_secrets() {
    let logins = |policy: Value, names: &str| {
        let (world, mut object) = (world("{}"), parse(&pod("", "r.io/a@D")));
        object["spec"]["imagePullSecrets"] = parse(names);
        let found = admit(&world, &[policy], create("Pod", &object.to_string()));
        (world.registry.logins.take().join(" "), found)
    };
    let tenants = |entry| namespaced(verifying("{}", entry), "team");
    let own = "SIGNED, imageRegistryCredentials: {secrets: [pull]}";
    assert_eq!(
        logins(verifying("{}", own), "[{name: pull}]").0,
        "home team home"
    );
    assert_eq!(logins(tenants(own), "[]").0, "team");
    assert_eq!(
        logins(
            tenants("SIGNED"),
            "[{name: home/pull}, {name: ../../home/secrets/pull}]"
        )
        .0,
        ""
    );
    assert!(
        logins(tenants("key: 'k8s://home/key'"), "[]")
            .1
            .contains("only in its own namespace")
    );
}

fn image_policy(kind: &str, spec: &str) -> Value {
    let attestor =
        |key| format!("{{name: {key}, cosign: {{key: {{expression: \"'-----BEGIN {key}'\"}}}}}}");
    let spec = spec
        .replace("ALL(", "{expression: 'images.containers.all(i, ")
        .replace(")END", ")'}");
    let spec = spec.replace("BY(", "verifyImageSignatures(i, ");
    let (a, b) = (attestor("a"), attestor("b"));
    document(
        kind,
        &format!("attestors: [{a}, {b}], attestations: [{{name: s, intoto: {{type: s}}}}], {spec}"),
    )
}

#[test]
fn an_image_validating_policy() {
    let world = world(
        "{a: [{key: a}, {key: a, type: s, predicate: {found: 1}}], ab: [{key: a}, {key: b}]}",
    );
    let make = |spec: &str| {
        let lenient = "failurePolicy: Ignore, validationConfigurations: {required: false}";
        let attested = "ALL(verifyAttestationSignatures(i, attestations.s, [attestors.a]) > 0)END";
        image_policy(
            "ImageValidatingPolicy",
            &spec
                .replace("LENIENT", lenient)
                .replace("ATTESTED", attested),
        )
    };
    table(&world, make, "
        validations: [ALL(BY([attestors.a, attestors.b]) == 2)END] ; ab:1 ; pass ab:1@D ; success
        validations: [ALL(BY([attestors.a, attestors.a]) == 2)END] ; r.io/a ; fail! ; index 0
        validations: [ALL(BY([attestors.b]) > 0)END] ; r.io/a ; fail! ; (image r.io/a@D: attestor b: no matching signatures
        validations: [ALL(true)END] ; r.io/a ; fail! ; required to pass a signature check
        validations: [ALL(false)END], matchImageReferences: [{glob: 'r.io/{b,c}:1'}] ; r.io/a:1 ; pass r.io/a:1 s ; success
        validations: [ALL(false)END], matchImageReferences: [{glob: 'r.io/{b,c}:1'}] ; r.io/b:1 ; fail! r.io/b:1@D ; index 0
        validations: [ALL(false)END], matchImageReferences: [{expression: 'ref == \"r.io/b\"'}] ; r.io/b ; fail! ; index 0
        validations: [ALL(false)END], matchImageReferences: [{expression: 'image(ref).registry() == \"x.io\"'}] ; r.io/b@D ; pass ; success
        validations: [ALL(true)END], validationConfigurations: {mutateDigest: false} ; r.io/a ; fail! ; does not have a digest
        validations: [ATTESTED, ALL(extractPayload(i, attestations.s).predicate.found == 1)END] ; r.io/a ; pass ; success
        validations: [ALL(extractPayload(i, attestations.s).predicate.found == 1)END] ; r.io/a ; error! ; has passed verifyAttestationSignatures
        validations: [ALL(BY([attestors.a]) == 0)END], LENIENT ; down.io/a@D ; error d ; no answer
        validations: [ALL(BY([attestors.a]) > 0)END], failurePolicy: Ignore ; down.io/a@D ; error! ; no answer
        validations: [ALL(getImageData(i).resolvedImage == i)END], LENIENT ; r.io/a:1 ; pass ; success
        validations: [{expression: 'images.x == [\"r.io/a\"]'}], images: [{name: x, expression: '[\"r.io/a\"]'}], LENIENT ; r.io/a ; fail! ; r.io/a does not have a digest");

    // `required` counts a later policy's check, but not a tenant's.
    let silent = image_policy("ImageValidatingPolicy", "validations: [ALL(true)END]");
    for (kind, expected) in [
        ("ImageValidatingPolicy", "pass pass"),
        ("NamespacedImageValidatingPolicy", "fail! pass"),
    ] {
        let mut later = image_policy(kind, "validations: [ALL(BY([attestors.a]) > 0)END]");
        later["metadata"]["name"] = "z".into();
        let found = admit(
            &world,
            &[silent.clone(), later],
            create("Pod", &pod("", "r.io/a")),
        );
        assert!(found.starts_with(expected), "{found}");
    }
}

#[test]
fn what_an_image_says_of_itself_is_no_wildcard() {
    let rule = "{context: [{name: user, imageRegistry: {reference: 'r.io/a', jmesPath: configData.config.User}}],
        validate: {deny: {conditions: [{key: '{{ user }}', operator: AnyNotIn, value: ['1000']}]}}}";
    assert_eq!(status(rule, &create("Pod", "{}")), "fail");
}

#[test]
fn what_narrows_trust_is_honoured_or_refused() {
    for (entry, cause) in [
        ("attestations: [{type: s}]", "give it `attestors`"),
        ("attestors: [{count: 2, entries: [KEY(a)]}]", "from 1 to 1"),
        (
            "attestors: [{entries: [{keys: {kms: 'hashivault://a'}}]}]",
            "KMS (`hashivault`)",
        ),
        (
            "attestors: [{entries: [{keys: {publicKeys: 'azurekms://a'}}]}]",
            "KMS (`azurekms`)",
        ),
        ("attestors: [{entries: [{}]}]", "exactly one of keys"),
        ("SIGNED, type: Notary", "only `certificates`"),
        (
            "SIGNED, imageRegistryCredentials: {providers: [google]}",
            "credential helper `google`",
        ),
        (
            "SIGNED, failureAction: Audit",
            "mutateDigest must be set to false",
        ),
        (
            "SIGNED, imageReferences: ['{{ request.name }}']",
            "cannot hold variables",
        ),
        (
            "type: SigstoreBundle, attestors: [{entries: [{keyless: {roots: r, issuer: i}}]}]",
            "a subject and an issuer",
        ),
    ] {
        let compiled = policy::compile(&verifying("{}", entry), &Options::default());
        let problems = compiled.problems();
        assert!(
            matches!(problems, [only] if only.message.contains(cause)),
            "{entry}: {problems:?}"
        );
    }
}
