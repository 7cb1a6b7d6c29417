use super::*;

fn review(api_version: &str, spec: &str) -> String {
    let exception = json!({
        "apiVersion": api_version, "kind": "PolicyException",
        "metadata": {"name": "e", "namespace": "a"}, "spec": yaml::parse(spec).unwrap(),
    });
    let compiled = [document("{}", "{name: limits}"), exception];
    let [Compiled::Policy(policy), Compiled::Exception(exception)] =
        compiled.map(|it| compile(&it, &Options::default()))
    else {
        panic!("not a policy and an exception");
    };
    assert_eq!(exception.problems, []);
    let found = exception.review(&[policy], &["in-a-file".to_owned()].into());
    found.join("\n").replace("the exception a/e: ", "")
}

#[test]
fn an_exception_that_exempts_less_than_it_seems_to_says_so() {
    let lacks = |kind, rule| {
        format!("a {kind} is still judged by the rule `{rule}` of p; add that to ruleNames")
    };
    for (policy, rules, kinds, expected) in [
        ("p", "limits", "Pod", String::new()),
        ("p", "'*'", "Pod, CronJob", String::new()),
        (
            "p",
            "limits, autogen-limits",
            "Pod, Deployment",
            String::new(),
        ),
        ("in-a-file", "any", "Pod", String::new()),
        (
            "p",
            "limits",
            "Pod, apps/v1/Deployment",
            lacks("Deployment", "autogen-limits"),
        ),
        (
            "p",
            "limits, autogen-limits",
            "'*'",
            lacks("CronJob", "autogen-cronjob-limits"),
        ),
        ("p", "autogen-limits", "Pod, Job", lacks("Pod", "limits")),
        (
            "p",
            "limit",
            "Pod",
            "p has no rule named `limit`; did you mean `limits`?".into(),
        ),
        (
            "other",
            "limits",
            "Pod",
            "kubegate has no policy named `other`".into(),
        ),
    ] {
        let spec = format!(
            "{{exceptions: [{{policyName: {policy}, ruleNames: [{rules}]}}], match: {{any: [{{resources: {{kinds: [{kinds}]}}}}]}}}}"
        );
        assert_eq!(review("kyverno.io/v2", &spec), expected, "{spec}");
    }
    let spec =
        "{policyRefs: [{name: p, kind: ValidatingPolicy}], expiresAt: '2001-01-01T00:00:00Z'}";
    assert_eq!(
        review("policies.kyverno.io/v1", spec),
        "it expired at 2001-01-01T00:00:00Z\np is a ClusterPolicy, not a ValidatingPolicy; name it as such in a PolicyException of kyverno.io"
    );
}
