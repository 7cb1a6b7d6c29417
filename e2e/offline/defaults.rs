//! `kubegate apply` judges a manifest with the server's defaults, and prints it without them.

use super::*;

const WEB: &str =
    "{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {ports: [{port: 80}]}}";
const POD: &str = "{apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {hostPID: false, containers: [{name: app, image: 'app:1'}]}}";
const SECRET: &str =
    "{apiVersion: v1, kind: Secret, metadata: {name: web}, stringData: {key: hunter2}}";
const WIDGET: &str = "{apiVersion: example.com/v1, kind: Widget, metadata: {name: web}, spec: {colour: null, note: null, parts: [{}], stray: 1}}";
const WIDGETS: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  names: {kind: Widget, plural: widgets}
  versions:
  - name: v1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            properties:
              colour: {default: red}
              note: {default: none, nullable: true}
              parts: {items: {properties: {size: {default: 3}}}}";

fn folder(manifests: &str, body: &str) -> Folder {
    let kinds = "match: {any: [{resources: {kinds: [Pod, Service, Secret, StatefulSet, Widget]}}]}";
    let folder = Folder::new();
    folder
        .rule(&format!("{kinds}, {body}"))
        .write("m.yaml", manifests);
    folder
}

fn applied(manifests: &str, body: &str) -> Run {
    folder(manifests, body).run("apply policy.yaml -r m.yaml")
}

/// The Pod, with these fields in its spec and in its container.
fn pod(spec: &str, container: &str) -> String {
    POD.replace("hostPID: false", spec)
        .replace("image: 'app:1'", container)
}

#[test]
fn rules_see_what_the_server_would_fill_in() {
    let set = "{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: web}, spec: {volumeClaimTemplates: [{spec: {}}]}}";
    for (manifest, seen) in [
        (
            WEB.to_owned(),
            "spec: {type: ClusterIP, ports: [{protocol: TCP, targetPort: 80}]}",
        ),
        (
            SECRET.into(),
            "type: Opaque, data: {key: aHVudGVyMg==}, X(stringData): ''",
        ),
        (
            set.into(),
            "spec: {replicas: 1, volumeClaimTemplates: [{spec: {volumeMode: Filesystem}}]}",
        ),
        (
            POD.into(),
            "spec: {X(hostPID): '', serviceAccountName: default, enableServiceLinks: true, containers: [{imagePullPolicy: IfNotPresent}]}",
        ),
        (
            pod("a: b", "image: my_org/app"),
            "spec: {a: b, containers: [{imagePullPolicy: Always}]}",
        ),
        (
            pod(
                "resourceClaims: [{name: a}], priority: high",
                "image: app, ports: 1",
            ),
            "spec: {restartPolicy: Always, priority: high, containers: [{imagePullPolicy: Always}]}",
        ),
        (
            pod("hostNetwork: true", "ports: [{containerPort: 80}]"),
            "spec: {containers: [{ports: [{hostPort: 80}]}]}",
        ),
        (
            pod("a: b", "resources: {limits: {cpu: 0.5}}"),
            "spec: {containers: [{resources: {requests: {cpu: '50?m'}}}]}",
        ),
    ] {
        let folder = folder(&manifest, &format!("validate: {{pattern: {{{seen}}}}}"));
        let run = folder.run("apply policy.yaml -r m.yaml");
        assert_eq!((run.code, &*run.err), (0, ""), "{seen}: {run:?}");
        // Kyverno's tests expect the manifest as it is written.
        let expected = "results: [{policy: p, rule: r, resources: [web], result: fail}]";
        let test = format!("{{policies: [policy.yaml], resources: [m.yaml], {expected}}}");
        folder
            .write("kyverno-test.yaml", test)
            .run("test .")
            .is(0, "1 passed");
    }
}

#[test]
fn a_default_that_a_cluster_would_deny_fails() {
    applied(WEB, "validate: {pattern: {spec: {=(type): '!ClusterIP'}}}").is(1, "/spec/type/");
    let pulls = "validate: {pattern: {spec: {containers: [{=(imagePullPolicy): Always}]}}}";
    applied(POD, pulls).is(1, "/spec/containers/0/imagePullPolicy/");
}

#[test]
fn a_custom_resource_gets_the_defaults_of_a_definition_among_the_inputs() {
    let seen = "validate: {assert: {object: {spec: {colour: red, note: null, parts: [{size: 3}], (stray): null}}}}";
    let folder = folder(WIDGET, seen);
    folder.write("crd.yaml", WIDGETS);
    folder
        .run("apply policy.yaml -r m.yaml")
        .is(1, "object.spec.");
    for flag in ["-r crd.yaml", "--context-file crd.yaml", "crd.yaml"] {
        folder
            .run(&format!("apply policy.yaml {flag} -r m.yaml"))
            .is(0, "1 pass");
    }
}

#[test]
fn what_a_mutation_adds_is_defaulted_before_it_is_validated() {
    let folder = Folder::new();
    let rules = POLICIES
        .replace(
            "{metadata: {labels: {+(tier): web}}}",
            "{spec: {containers: [{name: side, image: side}]}}",
        )
        .replace(
            r#"{metadata: {labels: {team: "?*", tier: "?*"}}}"#,
            "{spec: {containers: [{=(imagePullPolicy): '!Always'}]}}",
        );
    folder.write("policy.yaml", rules).write("m.yaml", POD);
    folder
        .run("apply policy.yaml -r m.yaml")
        .is(1, "/spec/containers/0/imagePullPolicy/");
}

#[test]
fn an_object_that_is_looked_up_has_its_defaults_too() {
    let selector = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}}";
    Folder::new()
        .rule(&format!(
            "match: {{resources: {{kinds: [Pod], {selector}}}}}, validate: {{deny: {{}}}}"
        ))
        .write(
            "m.yaml",
            format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: shop}}}}\n---\n{POD}"),
        )
        .run("apply policy.yaml -r m.yaml -n shop")
        .is(1, "1 fail");
}

#[test]
fn the_printed_manifest_gains_the_mutation_and_no_default() {
    let app = "{name: app, image: 'app:1'}";
    let with = |containers: &str| POD.replace(app, containers);
    let merge = |patch: &str| format!("mutate: {{patchStrategicMerge: {patch}}}");
    let add = |path: &str, value: &str| {
        format!("mutate: {{patchesJson6902: '[{{op: add, path: {path}, value: {value}}}]'}}")
    };
    let read_only = "mutate: {patchStrategicMerge: {spec: {containers: [{(name): '*', volumeMounts: [{(name): '*', readOnly: false}]}]}}}";
    for (manifest, rule, expected) in [
        (POD, merge("{spec: {+(dnsPolicy): None}}"), POD.to_owned()),
        (POD, read_only.to_owned(), POD.to_owned()),
        (
            POD,
            merge("{spec: {containers: [{name: side, image: side}]}}"),
            with(&format!("{{name: side, image: side}}, {app}")),
        ),
        (
            POD,
            merge("{spec: {containers: [{(name): '*', imagePullPolicy: Always}]}}"),
            with("{name: app, image: 'app:1', imagePullPolicy: Always}"),
        ),
        (
            POD,
            merge("{spec: {securityContext: {runAsUser: 1}}}"),
            POD.replace("hostPID", "securityContext: {runAsUser: 1}, hostPID"),
        ),
        (
            POD,
            add("/spec/tolerations/-", "{key: a}"),
            POD.replace("hostPID", "tolerations: [{key: a}], hostPID"),
        ),
        (
            POD,
            add("/spec/volumes/0", "{name: a}"),
            POD.replace("hostPID", "volumes: [{name: a}], hostPID"),
        ),
        (
            WEB,
            add("/spec/ports/0/port", "81"),
            WEB.replace("80", "81"),
        ),
        (
            WEB,
            add("/spec/ports/0", "{port: 22}"),
            WEB.replace("[", "[{port: 22}, "),
        ),
        (
            SECRET,
            merge("{stringData: {b: c}}"),
            SECRET.replace("hunter2", "hunter2, b: c"),
        ),
        (
            SECRET,
            merge("{data: {key: YQ==}}"),
            SECRET.replace("key: hunter2}", "}, data: {key: YQ==}"),
        ),
    ] {
        let printed = |manifest: &str, rule: &str| {
            let run = folder(manifest, rule).run("apply policy.yaml -r m.yaml -o yaml");
            assert_eq!(run.code, 0, "{run:?}");
            let mut lines: Vec<String> = run.out.lines().map(str::to_owned).collect();
            lines.sort();
            lines
        };
        assert_eq!(
            printed(manifest, &rule),
            printed(&expected, "validate: {pattern: {}}"),
            "{rule}"
        );
    }
    let run = applied(
        POD,
        &merge("{spec: {containers: [{name: side, image: side}]}}"),
    );
    let changed = run
        .out
        .lines()
        .filter(|line| line.trim_start().starts_with("+ "));
    assert_eq!(changed.count(), 2, "{run:?}");
}

#[test]
fn a_place_that_depends_on_the_cluster_is_named_once() {
    let limits =
        "validate: {pattern: {spec: {containers: [{resources: {limits: {memory: '?*'}}}]}}}";
    assert_eq!(
        applied(&format!("{POD}\n---\n{POD}"), limits).err,
        "warning: p/r reads spec.containers[0].resources.limits, which a Pod leaves unset and the server may fill in; --cluster would tell\n"
    );
}

#[test]
fn a_verdict_that_no_default_can_change_gets_no_warning() {
    for (manifest, body) in [
        (
            WEB,
            "validate: {pattern: {metadata: {labels: {team: '?*'}}}}",
        ),
        (
            WEB,
            "validate: {pattern: {spec: {=(type): '!LoadBalancer'}}}",
        ),
        (
            POD,
            "validate: {pattern: {spec: {=(volumes): [{X(hostPath): 'null'}]}}}",
        ),
        (
            POD,
            "validate: {podSecurity: {level: restricted, version: latest}}",
        ),
        (POD, "validate: {message: '{{ request.object }}', deny: {}}"),
    ] {
        assert_eq!(applied(manifest, body).err, "", "{body}");
    }
}

#[test]
fn the_status_stays_as_it_is_written() {
    let run = Folder::new()
        .rule("match: {any: [{resources: {kinds: [Pod]}}]}, validate: {pattern: {status: {phase: '?*'}}}")
        .write("m.yaml", POD.replace("spec:", "status: {phase: Pending}, spec:"))
        .run("apply policy.yaml -r m.yaml");
    assert_eq!((run.code, &*run.err), (0, ""));
}
