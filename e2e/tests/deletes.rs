//! Deletes are judged on the object that would go.

use serde_json::json;

use crate::support::*;

fn keep_pink() -> String {
    deny_when(
        "keep-pink",
        "{kinds: [ConfigMap], operations: [DELETE]}",
        "request.oldObject.data.color == 'pink'",
    )
}

#[test]
fn a_delete_is_judged_with_or_without_a_body() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(&keep_pink());
    let pink = path(&lab.direct.create(&config_map("pink", "pink")).ok());
    for user in lab.developers() {
        let client = proxy.client(user);
        // With a body the server ignores `dryRun` in the query, and really deletes.
        for (query, body) in [
            ("", ""),
            ("", r#"{"propagationPolicy": "Background"}"#),
            ("?dryRun=All", "{}"),
        ] {
            client
                .send("DELETE", &format!("{pink}{query}"), JSON, body)
                .denied_by("keep-pink");
            assert!(lab.direct.exists(&pink));
            let blue = path(&lab.direct.create(&config_map("blue", "blue")).ok());
            client
                .send("DELETE", &format!("{blue}{query}"), JSON, body)
                .ok();
            assert!(!lab.direct.exists(&blue), "{query} {body}");
        }
    }
    proxy
        .kubectl(&lab.plane.tom, "delete configmap pink")
        .fails_with("keep-pink");
}

#[test]
fn the_callers_own_delete_options_hold() {
    let lab = Lab::new();
    let proxy = lab.enforce(&keep_pink());
    let client = proxy.client(&lab.plane.tom);
    let blue = path(&lab.direct.create(&config_map("blue", "blue")).ok());
    client.delete(&format!("{blue}?dryRun=All")).ok();
    client
        .send("DELETE", &blue, JSON, r#"{"dryRun": ["All"]}"#)
        .ok();
    client.delete(&format!("{CONFIG_MAPS}?dryRun=All")).ok();
    client
        .send(
            "DELETE",
            &blue,
            JSON,
            r#"{"preconditions": {"uid": "another"}}"#,
        )
        .failed(409);
    client.delete(&format!("{CONFIG_MAPS}/absent")).failed(404);
    client
        .delete(&format!("{blue}?propagationPolicy=Orphan"))
        .ok();
    assert_eq!(
        lab.direct.get(&blue).ok()["metadata"]["finalizers"],
        json!(["orphan"])
    );
}

#[test]
fn a_collection_delete_removes_nothing_unless_every_member_may_go() {
    let lab = Lab::new().with_client_certificates();
    let proxy = lab.enforce(&keep_pink());
    let client = proxy.client(&lab.plane.carol);
    let stored = [("a", "blue"), ("b", "pink"), ("c", "blue")].map(|(name, color)| {
        path(
            &lab.direct
                .create(&labelled(config_map(name, color), "color", color))
                .ok(),
        )
    });
    let remaining = || stored.each_ref().map(|path| lab.direct.exists(path));
    client.delete(CONFIG_MAPS).denied_by("keep-pink");
    assert_eq!(remaining(), [true, true, true]);
    client
        .delete(&format!("{CONFIG_MAPS}?labelSelector=color%3Dblue"))
        .ok();
    assert_eq!(remaining(), [false, true, false]);
}

#[test]
fn a_wildcard_rule_protects_a_kind_that_is_defined_after_it() {
    let lab = Lab::new();
    let resources =
        "{kinds: ['*/*'], operations: [DELETE], selector: {matchLabels: {protected: always}}}";
    let proxy = lab.enforce(&deny_when("protected", resources, "`true`"));
    let client = proxy.client(&lab.plane.tom);
    client
        .delete(&path(
            &lab.direct.create(&config_map("before", "blue")).ok(),
        ))
        .ok();

    let widget = lab.define_widgets(&json!({"type": "object"}));
    let stored = path(
        &lab.direct
            .create(&labelled(widget, "protected", "always"))
            .ok(),
    );
    client.delete(&stored).denied_by("protected");
    lab.direct
        .merge(&stored, &json!({"metadata": {"labels": null}}))
        .ok();
    client.delete(&stored).ok();
}
