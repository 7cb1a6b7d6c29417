//! Our `podSecurity` verdicts are those of the server's own Pod Security admission.

use serde_json::{Value, json};

use crate::support::*;

/// Each release at which a standard changed, the one before it, and both ends.
const MINORS: [u32; 20] = [
    0, 7, 8, 18, 19, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32, 33, 34, 99,
];

/// Merge patches on a Pod that meets the restricted level. `container` patches its container.
const VARIANTS: &str = "
- {}
- {spec: {hostNetwork: true}}
- {spec: {hostPID: true}}
- {spec: {hostIPC: true}}
- {spec: {volumes: [{name: v, hostPath: {path: /tmp}}]}}
- {spec: {volumes: [{name: v, nfs: {server: nfs.example, path: /}}]}}
- {spec: {volumes: [{name: v}, {name: w, csi: {driver: csi.example}}, {name: x, secret: {secretName: s}}]}}
- {spec: {securityContext: {runAsNonRoot: null}}}
- {spec: {securityContext: {runAsNonRoot: null}}, container: {securityContext: {runAsNonRoot: true}}}
- {spec: {securityContext: {runAsNonRoot: false}}, container: {securityContext: {runAsNonRoot: true}}}
- {spec: {securityContext: {runAsUser: 0}}}
- {spec: {securityContext: {seccompProfile: null}}}
- {spec: {securityContext: {seccompProfile: null}}, container: {securityContext: {seccompProfile: {type: Localhost, localhostProfile: p}}}}
- {spec: {securityContext: {seccompProfile: null}}, metadata: {annotations: {seccomp.security.alpha.kubernetes.io/pod: unconfined}}}
- {spec: {securityContext: {appArmorProfile: {type: Unconfined}}}}
- {spec: {securityContext: {seLinuxOptions: {user: system_u}}}}
- {spec: {securityContext: {sysctls: [{name: kernel.sem, value: '1'}]}}}
- {spec: {securityContext: {sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: '1'}, {name: net.ipv4.ping_group_range, value: '1'}]}}}
- {spec: {securityContext: {sysctls: [{name: net.ipv4.ip_local_reserved_ports, value: '1'}]}}}
- {spec: {securityContext: {sysctls: [{name: net.ipv4.tcp_fin_timeout, value: '1'}, {name: net.ipv4.tcp_keepalive_probes, value: '1'}]}}}
- {spec: {securityContext: {sysctls: [{name: net.ipv4.tcp_wmem, value: '1'}]}}}
- {spec: {hostNetwork: true, securityContext: {windowsOptions: {hostProcess: true}}}}
- {spec: {os: {name: windows}, securityContext: {seccompProfile: null}}, container: {securityContext: null}}
- {spec: {initContainers: [{name: init, image: init}]}}
- {spec: {hostUsers: false}, container: {securityContext: {procMount: Unmasked}}}
- {spec: {hostUsers: false}, container: {securityContext: {runAsUser: 0}}}
- {metadata: {annotations: {container.apparmor.security.beta.kubernetes.io/app: unconfined}}}
- {metadata: {annotations: {container.apparmor.security.beta.kubernetes.io/app: localhost/p}}}
- {container: {securityContext: {privileged: true, allowPrivilegeEscalation: null}}}
- {container: {securityContext: {allowPrivilegeEscalation: true}}}
- {container: {securityContext: {capabilities: null}}}
- {container: {securityContext: {capabilities: {add: [NET_BIND_SERVICE]}}}}
- {container: {securityContext: {capabilities: {add: [CHOWN, SYS_CHROOT]}}}}
- {container: {securityContext: {capabilities: {add: [NET_RAW]}}}}
- {container: {securityContext: {seccompProfile: {type: Unconfined}}}}
- {container: {securityContext: {seLinuxOptions: {type: container_engine_t}}}}
- {container: {securityContext: {seLinuxOptions: {type: container_kvm_t, level: s0}}}}
- {container: {ports: [{containerPort: 80, hostPort: 80}]}}
- {container: {readinessProbe: {httpGet: {host: db.example, port: 80}}}}
- {container: {lifecycle: {preStop: {tcpSocket: {host: db.example, port: 80}}}}}
";

fn restricted_pod(variant: &Value) -> Value {
    let mut pod = pod("p");
    pod["spec"]["securityContext"] =
        json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    let container = &mut pod["spec"]["containers"][0];
    container["securityContext"] =
        json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    json_patch::merge(container, variant.get("container").unwrap_or(&json!({})));
    with(pod, with(variant.clone(), json!({"container": null})))
}

#[test]
fn verdicts_agree_with_the_server_at_each_level_and_version() {
    let lab = Lab::new().proxy_only();
    let (mut names, mut rules) = (Vec::new(), Vec::new());
    for level in ["baseline", "restricted"] {
        for minor in MINORS {
            let name = format!("{}-{level}-{minor:02}", lab.namespace);
            let version = if minor == 99 {
                "latest".to_owned()
            } else {
                format!("v1.{minor}")
            };
            let labels = json!({"pod-security.kubernetes.io/enforce": level, "pod-security.kubernetes.io/enforce-version": version});
            lab.direct
                .create(&with(
                    namespace(&name),
                    json!({"metadata": {"labels": labels}}),
                ))
                .ok();
            lab.direct
                .post(
                    &format!("/api/v1/namespaces/{name}/serviceaccounts"),
                    &named("v1", "ServiceAccount", "default"),
                )
                .ok();
            rules.push(
                json!({"name": name, "match": {"any": [{"resources": {"kinds": ["Pod"]}}]},
                "validate": {"podSecurity": {"level": level, "version": version}}}),
            );
            names.push(name);
        }
    }
    let proxy = lab.enforce(&Value::from(rules).to_string());
    let client = proxy.client(&lab.plane.admin);
    let mut refusals = 0;
    for variant in yaml(VARIANTS).as_array().unwrap() {
        let pod = restricted_pod(variant);
        let ours = client.post(&format!("{PODS}?dryRun=All"), &pod);
        let message = if ours.succeeded() {
            ""
        } else {
            ours.failed(403)
        };
        for name in &names {
            let theirs = lab
                .direct
                .post(&format!("/api/v1/namespaces/{name}/pods?dryRun=All"), &pod);
            if !theirs.succeeded() {
                assert_mentions(theirs.failed(403), &["violates PodSecurity"]);
                refusals += 1;
            }
            assert_eq!(
                message.contains(name),
                !theirs.succeeded(),
                "{variant} under {name}: the server says {theirs}"
            );
        }
    }
    assert!(refusals > 0);
}
