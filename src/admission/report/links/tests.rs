use super::*;
use crate::admission::report::fixtures::{object, request};

fn load(text: &str) -> Result<Links, String> {
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    std::fs::write(&file, text).unwrap();
    Links::load(&[file.path().to_owned()])
}

fn anchor(spec: Value) -> Value {
    let mut anchor = object("SubnamespaceAnchor", json!({"name": "child"}));
    anchor["apiVersion"] = json!("hnc.x-k8s.io/v1alpha2");
    if !spec.is_null() {
        anchor["spec"] = spec;
    }
    anchor
}

#[test]
fn an_anchor_leads_to_its_namespace_and_back() {
    let links = Links::load(&[]).unwrap();
    let own = "kubernetes.io/metadata.name";
    for (spec, labels) in [
        (Value::Null, json!({own: "child"})),
        (
            json!({"labels": [{"key": "size", "value": "sm"}]}),
            json!({own: "child", "size": "sm"}),
        ),
    ] {
        let products = links.products_of(&request(anchor(spec), Value::Null));
        let [product] = products.as_slice() else {
            panic!("expected one product")
        };
        let annotations = json!({"hnc.x-k8s.io/subnamespace-of": "ns"});
        let metadata = json!({"name": "child", "labels": labels, "annotations": annotations});
        assert_eq!(product.object()["metadata"], metadata);
        let source = Source {
            group: "hnc.x-k8s.io".to_owned(),
            resource: "subnamespaceanchors".to_owned(),
            namespace: "ns".to_owned(),
            name: "child".to_owned(),
        };
        assert_eq!(
            links.sources_of(product.target(), product.object()),
            [source]
        );
        let plain = json!({"metadata": {"name": "child"}});
        assert_eq!(links.sources_of(product.target(), &plain), []);
    }
    let update = request(anchor(Value::Null), anchor(Value::Null));
    assert!(links.products_of(&update).is_empty());
}

const ROW: &str = "
source: {group: example.com, resource: widgets, name: '{{ product.metadata.labels.widget }}'}
product:
  resource: configmaps
  object: {apiVersion: v1, kind: ConfigMap, metadata: {name: '{{ source.metadata.name }}'}}
";

#[test]
fn a_row_adds_a_source_or_takes_the_place_of_the_built_in_one() {
    let links = load(&format!("\u{feff}---\n{ROW}---\n").replace('\n', "\r\n")).unwrap();
    assert_eq!(links.sources().count(), 2);
    let made = request(
        object("ConfigMap", json!({"labels": {"widget": "w"}})),
        Value::Null,
    );
    let found = links.sources_of(made.target(), made.object());
    assert_eq!((&*found[0].namespace, &*found[0].name), ("ns", "w"));
    let own = ROW
        .replace("example.com", "hnc.x-k8s.io")
        .replace("widgets", "subnamespaceanchors");
    assert_eq!(load(&own).unwrap().sources().count(), 1);
}

#[test]
fn a_wrong_row_is_refused_with_its_place_and_cause() {
    for (from, to, cause) in [
        ("group:", "groop:", "unknown field `groop`"),
        (
            "widgets",
            "Widget",
            "source.resource: expected a lower-case plural",
        ),
        (
            "{{ source.",
            "{{ sauce.",
            "product.object: unknown variable `sauce`",
        ),
        (
            "product.metadata.labels",
            "product.data",
            "only `product.metadata`",
        ),
        ("labels.widget", "labels.[", "source.name: "),
        ("kind: ConfigMap, ", "", "apiVersion and kind"),
    ] {
        let error = load(&ROW.replace(from, to)).err().unwrap();
        assert!(error.contains(".yaml:") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_prediction_for_an_event_does_not_quote_a_secret_source() {
    use crate::admission::report::fixtures::{SecretLookups, object, policy, set_of};
    let set = set_of(&[policy(
        "{validationFailureAction: Enforce, rules: [{name: r, match: {resources: {kinds: [ConfigMap]}},
          validate: {message: 'not {{ request.object.metadata.labels.key }}', deny: {}}}]}",
    )]);
    let product = object(
        "ConfigMap",
        json!({"name": "c", "labels": {"key": "hunter2"}}),
    );
    let exclusions = crate::engine::Exclusions::new("kubegate", true, &[], &[], &[]);
    let prediction = Prediction::of(
        request(product, Value::Null),
        &set,
        &exclusions,
        &SecretLookups,
    )
    .unwrap();
    let quotes = |resource| prediction.publishable_notes("K", resource)[0].contains("hunter2");
    assert!(quotes("services") && !quotes("secrets"));
}
