//! One line for each decision, and nothing secret in any.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn each_decision_is_one_line_that_says_who_what_and_why() {
    let lab = Lab::new().with_client_certificates();
    for format in ["text", "json"] {
        let proxy = lab
            .serve()
            .rules(NO_PINK)
            .set("--log-format", format)
            .flag("--no-audit-log")
            .start();
        let (refused, admitted) = (format!("refused-{format}"), format!("admitted-{format}"));
        proxy
            .client(&lab.plane.tom)
            .create(&config_map(&refused, "pink"))
            .denied_by("no-pink");
        proxy
            .client(&lab.plane.carol)
            .create(&config_map(&admitted, "blue"))
            .ok();
        assert_mentions(
            &proxy.logged(&[&refused]),
            &[
                "tom",
                "CREATE",
                "ConfigMap",
                &lab.namespace,
                "no-pink",
                "denied",
                "ms",
            ],
        );
        assert_mentions(
            &proxy.logged(&[&admitted]),
            &["carol", "CREATE", "ConfigMap", "allowed", "ms"],
        );
        let log = proxy.log();
        assert_eq!(
            log.lines()
                .filter(|line| line.contains(&refused) || line.contains(&admitted))
                .count(),
            2,
            "{log}"
        );
        assert_eq!(
            log.lines()
                .all(|line| serde_json::from_str::<Value>(line).is_ok()),
            format == "json",
            "{log}"
        );
    }
}

#[test]
fn tokens_and_the_data_of_secrets_stay_out_of_the_log() {
    let lab = Lab::new();
    let proxy = lab.enforce("
- name: quoting
  match: {any: [{resources: {kinds: [Secret], names: [quoted]}}]}
  validate: {message: 'weak: {{ request.object.data.word }}', deny: {}}
- name: erring
  match: {any: [{resources: {kinds: [Secret], names: [erring]}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {n: \"{{ to_boolean(request.object.data.word) }}\"}}}}
- name: stamping
  match: {any: [{resources: {kinds: [Secret], names: [stamped]}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {seen: here}}}}");
    let word = "correct-horse";
    let secret = |name| {
        with(
            named("v1", "Secret", name),
            json!({"stringData": {"word": word}}),
        )
    };
    let client = proxy.client(&lab.plane.tom);
    client.create(&secret("quoted")).denied_by("quoting");
    assert!(!client.create(&secret("erring")).succeeded());
    proxy
        .client(&User::with_token("tom", "token-of-nobody"))
        .create(&secret("stamped"))
        .failed(401);
    client.create(&secret("stamped")).ok();
    proxy.logged(&["stamped", "tom"]);
    let log = proxy.log();
    for hidden in [word, &BASE64_STANDARD.encode(word), "token-of-"] {
        assert!(!log.contains(hidden), "{hidden} is in the log: {log}");
    }
}
