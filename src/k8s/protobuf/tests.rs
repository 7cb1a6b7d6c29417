//! The fixtures are objects fetched from kube-apiserver 1.34, once in each encoding.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use prost::encoding::{WireType, encode_key, encode_varint};
use serde_json::json;

use super::wire::WireValue;
use super::*;
use crate::k8s::built_in::Leaf;

macro_rules! fixtures {
    ($($name:literal),*) => {
        &[$((
            include_bytes!(concat!("fixtures/", $name, ".pb")),
            include_str!(concat!("fixtures/", $name, ".json")),
        )),*]
    };
}

const FIXTURES: &[(&[u8], &str)] = fixtures![
    "configmap",
    "controllerrevision",
    "crd",
    "lease",
    "pod",
    "review"
];

fn bytes(number: u32, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut record = Vec::new();
    wire::append(&mut record, number, content.as_ref());
    record
}

fn int(number: u32, value: i64) -> Vec<u8> {
    let mut record = Vec::new();
    encode_key(number, WireType::Varint, &mut record);
    encode_varint(value.cast_unsigned(), &mut record);
    record
}

/// `records` inside messages with the field numbers of `path`, outermost first.
fn at(path: &[u32], records: &[Vec<u8>]) -> Vec<u8> {
    let wrap = |inner, number: &u32| bytes(*number, inner);
    path.iter().rev().fold(records.concat(), wrap)
}

fn body(api_version: &str, kind: &str, records: &[Vec<u8>]) -> Vec<u8> {
    let types = at(&[1], &[bytes(1, api_version), bytes(2, kind)]);
    [MAGIC.to_vec(), types, at(&[2], records)].concat()
}

fn pod(records: &[Vec<u8>]) -> Vec<u8> {
    body("v1", "Pod", records)
}

fn crd_with_schema(records: &[Vec<u8>]) -> Vec<u8> {
    let spec = at(&[2, 7, 4, 1], records);
    body(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &[spec],
    )
}

fn leaf(leaf: Leaf, occurrences: &[Vec<u8>]) -> Result<Value, String> {
    let payloads = occurrences.iter().map(|bytes| WireValue::Bytes(bytes));
    let decoded = leaf.decode(&Records(payloads.collect()));
    decoded.map_err(|cause| cause.to_string())
}

#[track_caller]
fn assert_refused(body: &[u8], expected: &str) {
    let message = decode(body).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn agrees_with_the_servers_json() {
    for (protobuf, json) in FIXTURES {
        let expected: Value = serde_json::from_str(json).unwrap();
        assert_eq!(decode(protobuf).unwrap(), expected);
    }
}

#[test]
fn drops_plain_zeros_and_keeps_pointers_to_zero() {
    let (host_network, host_users) = (int(11, 0), int(37, 0));
    let spec = at(&[2], &[host_network, host_users, bytes(10, "")]);
    assert_eq!(
        decode(&pod(&[spec])).unwrap(),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "status": {},
               "spec": {"containers": null, "hostUsers": false}})
    );
}

#[test]
fn reads_delete_options_under_any_api_version() {
    for api_version in ["v1", "apps/v1", "meta.k8s.io/v1", "example.com/v9"] {
        let records = [int(1, 0), at(&[2], &[bytes(1, "u")]), bytes(5, "All")];
        assert_eq!(
            decode(&body(api_version, "DeleteOptions", &records)).unwrap(),
            json!({"apiVersion": api_version, "kind": "DeleteOptions", "gracePeriodSeconds": 0,
                   "preconditions": {"uid": "u"}, "dryRun": ["All"]})
        );
    }
}

#[test]
fn reads_the_bodies_of_subresources() {
    for (api_version, kind, record, pointer, expected) in [
        (
            "policy/v1",
            "Eviction",
            int(1, 5),
            "/deleteOptions/gracePeriodSeconds",
            json!(5),
        ),
        (
            "policy/v1beta1",
            "Eviction",
            int(1, 5),
            "/deleteOptions/gracePeriodSeconds",
            json!(5),
        ),
        (
            "v1",
            "Binding",
            bytes(3, "node"),
            "/target/name",
            json!("node"),
        ),
        (
            "autoscaling/v1",
            "Scale",
            int(1, -3),
            "/spec/replicas",
            json!(-3),
        ),
        (
            "authentication.k8s.io/v1",
            "TokenRequest",
            bytes(1, "a"),
            "/spec/audiences",
            json!(["a"]),
        ),
    ] {
        let object = decode(&body(api_version, kind, &[bytes(2, record)])).unwrap();
        assert_eq!(object.pointer(pointer), Some(&expected), "{kind}");
    }
}

#[test]
fn merges_repeated_occurrences() {
    let label = |key, value| at(&[11], &[bytes(1, key), bytes(2, value)]);
    let first = [
        bytes(1, "old"),
        bytes(3, "ns"),
        label("a", "1"),
        label("b", "1"),
        bytes(14, "x"),
    ];
    let second = [bytes(1, "new"), label("b", "2"), bytes(14, "y")];
    let host_network = [at(&[2], &[int(11, 1)]), at(&[2], &[int(11, 0)])].concat();
    let object = decode(&pod(&[at(&[1], &first), host_network, at(&[1], &second)])).unwrap();
    assert_eq!(
        object["metadata"],
        json!({"name": "new", "namespace": "ns", "labels": {"a": "1", "b": "2"},
               "finalizers": ["x", "y"]})
    );
    assert_eq!(object["spec"], json!({"containers": null}));
}

#[test]
fn takes_only_the_last_object_of_an_envelope() {
    let twice = [
        pod(&[at(&[1], &[bytes(1, "first")])]),
        at(&[2, 1], &[bytes(3, "ns")]),
    ];
    assert_eq!(
        decode(&twice.concat()).unwrap()["metadata"],
        json!({"namespace": "ns"})
    );
}

#[test]
fn reads_packed_and_unpacked_lists_alike() {
    let groups = at(&[2, 14], &[int(4, 1), bytes(4, [2, 0xac, 2]), int(4, 0)]);
    let object = decode(&pod(&[groups])).unwrap();
    assert_eq!(
        object["spec"]["securityContext"]["supplementalGroups"],
        json!([1, 2, 300, 0])
    );
}

#[test]
fn shows_one_side_of_a_schema_union() {
    let text = || bytes(5, "string");
    let dependency = |value| at(&[32], &[bytes(1, "a"), bytes(2, value)]);
    for (record, expected) in [
        (
            at(&[24, 1], &[text()]),
            json!({"items": {"type": "string"}}),
        ),
        (
            at(&[24], &[bytes(1, text()), bytes(2, "")]),
            json!({"items": [{}]}),
        ),
        (
            at(&[30], &[int(1, 0)]),
            json!({"additionalProperties": false}),
        ),
        (
            at(&[30], &[int(1, 1), bytes(2, "")]),
            json!({"additionalProperties": {}}),
        ),
        (
            dependency(bytes(2, "b")),
            json!({"dependencies": {"a": ["b"]}}),
        ),
        (dependency(bytes(1, "")), json!({"dependencies": {"a": {}}})),
    ] {
        let object = decode(&crd_with_schema(&[record])).unwrap();
        assert_eq!(
            object["spec"]["versions"][0]["schema"]["openAPIV3Schema"],
            expected
        );
    }
}

#[test]
fn writes_special_types_as_the_server_does() {
    let instant = || vec![[int(1, 86_400), int(2, 1_999)].concat()];
    for (kind, occurrences, expected) in [
        (Leaf::Time, instant(), json!("1970-01-02T00:00:00Z")),
        (
            Leaf::MicroTime,
            instant(),
            json!("1970-01-02T00:00:00.000001Z"),
        ),
        (Leaf::Time, vec![int(1, 0)], json!("1970-01-01T00:00:00Z")),
        (
            Leaf::Time,
            vec![int(1, 253_402_300_799)],
            json!("9999-12-31T23:59:59Z"),
        ),
        (Leaf::Time, vec![int(1, -62_135_596_800)], json!(null)),
        (Leaf::Time, vec![int(1, 5), vec![]], json!(null)),
        (Leaf::Duration, vec![int(1, 90_000_000_000)], json!("1m30s")),
        (Leaf::Quantity, vec![vec![]], json!("0")),
        (Leaf::Quantity, vec![bytes(1, "1Gi"), vec![]], json!("1Gi")),
        (
            Leaf::IntOrString,
            vec![bytes(3, "http"), int(1, 1)],
            json!("http"),
        ),
        (Leaf::IntOrString, vec![int(2, (1 << 32) + 80)], json!(80)),
        (Leaf::Json, vec![vec![]], json!(null)),
    ] {
        assert_eq!(leaf(kind, &occurrences), Ok(expected));
    }
}

#[test]
fn refuses_what_json_cannot_say() {
    for (kind, record, expected) in [
        (
            Leaf::Time,
            int(1, i64::MAX),
            "a time in the years 0 to 9999",
        ),
        (
            Leaf::MicroTime,
            int(1, -70_000_000_000),
            "a time in the years 0 to 9999",
        ),
        (Leaf::IntOrString, int(1, 2), "an integer or a string"),
        (Leaf::Json, bytes(1, MAGIC), "JSON"),
        (Leaf::String, vec![0xff], "UTF-8 text"),
    ] {
        assert_eq!(leaf(kind, &[record]), Err(format!("expected {expected}")));
    }
    let maximum = [&[9 << 3 | 1], f64::NAN.to_le_bytes().as_slice()].concat();
    assert_refused(
        &crd_with_schema(&[maximum]),
        "maximum: expected a finite number",
    );
}

#[test]
fn refuses_an_unknown_field_even_if_empty() {
    for unknown in [bytes(999, "x"), bytes(999, ""), int(999, 0)] {
        assert_eq!(
            decode(&pod(&[at(&[2, 2], &[unknown])]))
                .unwrap_err()
                .to_string(),
            "cannot read the protobuf body at spec.containers: this version of kubegate does not \
             know field 999 of v1.Container; send the request as JSON, or upgrade kubegate"
        );
    }
    assert_refused(&[pod(&[]), int(9, 0)].concat(), "field 9 of the envelope");
}

#[test]
fn refuses_a_body_without_a_known_type() {
    assert_refused(b"{}", "does not start with the Kubernetes protobuf prefix");
    assert_refused(MAGIC, "names no apiVersion and kind");
    assert_refused(
        &body("", "DeleteOptions", &[]),
        "names no apiVersion and kind",
    );
    assert_refused(
        &body("apps/v1", "Pod", &[]),
        r#"does not know "Pod" in "apps/v1""#,
    );
    assert_refused(
        &body("v1", "PodSpec", &[]),
        r#"does not know "PodSpec" in "v1""#,
    );
}

#[test]
fn refuses_bad_framing() {
    assert_refused(
        &pod(&[int(1, 1)]),
        "at metadata: expected a string or a message",
    );
    assert_refused(
        &pod(&[at(&[2], &[bytes(11, "")])]),
        "at spec.hostNetwork: expected an integer",
    );
    // Each occurrence must be whole, though these two would be if joined.
    let halves = [bytes(1, [0x0a, 1]), bytes(1, "a")];
    assert_refused(&pod(&halves), "at metadata: a field is cut short");
}

#[test]
fn bounds_depth_and_size() {
    let negated = |times| crd_with_schema(&[at(&vec![28; times], &[])]);
    assert!(decode(&negated(90)).is_ok());
    assert_refused(&negated(2_000), "nests more than 100 messages deep");
    let containers = bytes(2, bytes(2, "").repeat(200_000));
    assert_refused(&pod(&[containers]), "holds more than 500000 values");
}

#[test]
fn pin_changes_only_the_version_and_uid() {
    for (protobuf, json) in FIXTURES {
        let mut expected: Value = serde_json::from_str(json).unwrap();
        expected["metadata"]["resourceVersion"] = json!("77");
        assert_eq!(
            decode(&pin(protobuf, "77", None).unwrap()).unwrap(),
            expected
        );
        expected["metadata"]["uid"] = json!("u");
        assert_eq!(
            decode(&pin(protobuf, "77", Some("u")).unwrap()).unwrap(),
            expected
        );
    }
}

#[test]
fn pin_keeps_what_it_does_not_know() {
    let unknown = at(&[1], &[int(999, 1)]);
    let sent = body("example.com/v1", "Web", std::slice::from_ref(&unknown));
    let expected = body(
        "example.com/v1",
        "Web",
        &[unknown, at(&[1], &[bytes(6, "7")])],
    );
    assert_eq!(pin(&sent, "7", None).unwrap(), expected);

    let pinned = pin(&[MAGIC, &int(9, 1)].concat(), "7", None).unwrap();
    assert_eq!(
        pinned,
        [MAGIC, &int(9, 1), &at(&[2, 1], &[bytes(6, "7")])].concat()
    );
}

#[test]
fn pin_refuses_an_object_that_would_swallow_it() {
    let unfinished = vec![15 << 3 | 2, 5];
    let error = pin(&pod(&[unfinished]), "7", None).unwrap_err();
    assert!(error.to_string().contains("cut short"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_body_is_refused_or_stays_pinnable(
        fixture in select(FIXTURES),
        edits in prop::collection::vec(any::<(Index, u8)>(), 1..4),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        let mut body = fixture.0.to_vec();
        for (place, byte) in edits {
            *place.get_mut(&mut body) = byte;
        }
        if let Some(cut) = cut {
            body.truncate(cut.index(body.len()));
        }
        let pinned = pin(&body, "77", None);
        if let Ok(mut object) = decode(&body) {
            object["metadata"]["resourceVersion"] = json!("77");
            prop_assert_eq!(decode(&pinned.unwrap()).unwrap(), object);
        }
    }
}
