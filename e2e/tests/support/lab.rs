//! One test's corner of a control plane.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::{Value, json};

use super::endpoint::Endpoint;
use super::objects::{gadget, named, path, with};
use super::pool::Turn;
use super::proxy::{Paths, Serve};
use super::{
    Answer, CONFIG_MAPS, Client, Output, PODS, Plane, Proxy, Scratch, Stub, User, eventually,
    objects, yaml,
};

/// A namespace and a scratch folder, on a control plane that no other test is using.
///
/// Its proxies run as the chart installs them, with its default flags and rights, unless a test
/// says otherwise.
pub(crate) struct Lab<'a> {
    pub(crate) plane: &'a Plane,
    pub(crate) namespace: String,
    /// The API server itself.
    pub(crate) server: Endpoint,
    /// An administrator who goes around the proxy.
    pub(crate) direct: Client,
    pub(crate) files: Arc<Scratch>,
    /// The chart's values, where they are not its defaults.
    pub(super) values: Value,
    pub(super) paths: Paths,
    /// Set where other tests have used the plane before.
    pub(super) turn: Option<Turn>,
}

impl<'a> Lab<'a> {
    pub(crate) fn new() -> Self {
        let turn = Turn::take();
        let lab = Self::on(turn.0);
        Self {
            turn: Some(turn),
            ..lab
        }
    }

    pub(crate) fn on(plane: &'a Plane) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let namespace = format!("lab-{:03}", COUNT.fetch_add(1, Ordering::Relaxed));
        let files = Arc::new(Scratch::new());
        let server = Endpoint {
            namespace: namespace.clone(),
            files: files.clone(),
            ..plane.server.clone()
        };
        let direct = server.client(&plane.admin);
        direct.create(&objects::namespace(&namespace)).ok();
        direct
            .create(&objects::named("v1", "ServiceAccount", "default"))
            .ok();
        direct
            .create(&objects::binding(
                "RoleBinding",
                "dev",
                "cluster-admin",
                json!({"kind": "Group", "name": "dev"}),
            ))
            .ok();
        let developer = server.client(&plane.tom);
        eventually("dev has its rights", || {
            developer.get(CONFIG_MAPS).succeeded()
        });
        Self {
            plane,
            namespace,
            server,
            direct,
            files,
            values: json!({}),
            paths: Paths::All,
            turn: None,
        }
    }

    /// Sets values of the chart.
    pub(crate) fn with_values(mut self, values: Value) -> Self {
        self.values = with(self.values, values);
        self
    }

    pub(crate) fn with_client_certificates(self) -> Self {
        self.with_values(json!({"clientCertificates": true}))
    }

    /// As in a private cluster: the chart's flags, and a webhook that the server cannot reach.
    pub(crate) fn firewalled(mut self) -> Self {
        self.paths = Paths::Firewalled;
        self
    }

    /// The chart's rights without its other flags, for a test that chooses its own, or that needs
    /// writes to go around the proxy unjudged.
    pub(crate) fn proxy_only(mut self) -> Self {
        self.paths = Paths::Proxy;
        self
    }

    /// A certificate user and a token user, who both administer the namespace.
    pub(crate) fn developers(&self) -> [&'a User; 2] {
        [&self.plane.carol, &self.plane.tom]
    }

    /// An enforcing ClusterPolicy named after the namespace, for which `{ns}` stands in `rules`.
    pub(crate) fn policy(&self, rules: &str) -> Value {
        json!({
            "apiVersion": "kyverno.io/v1", "kind": "ClusterPolicy", "metadata": {"name": self.namespace},
            "spec": {"validationFailureAction": "Enforce", "background": false, "rules": yaml(&self.server.fill(rules))},
        })
    }

    /// A ready proxy that enforces `rules`.
    pub(crate) fn enforce(&self, rules: &str) -> Proxy {
        self.serve().rules(rules).start()
    }

    pub(crate) fn serve(&self) -> Serve<'_> {
        Serve::new(self)
    }

    /// Runs a command such as `doctor` as an administrator, for the installation in `home`.
    pub(crate) fn kubegate(&self, command: &str, home: &str) -> Output {
        let kubeconfig = self.server.kubeconfig(&self.plane.admin).to_string();
        let kubeconfig = self.files.write("admin.kubeconfig", kubeconfig);
        let arguments = [command, "--kubeconfig", &kubeconfig, "--namespace", home];
        Output::of(
            Command::new(env!("CARGO_BIN_EXE_kubegate"))
                .env_clear()
                .args(arguments),
        )
    }

    /// The CA that the installation in `home` publishes, once it is another than `known`.
    pub(crate) fn published_authority(&self, home: &str, known: &str) -> String {
        let read = || {
            let reply = self
                .direct
                .get(&format!("/api/v1/namespaces/{home}/configmaps/kubegate-ca"));
            reply.body["data"]["ca.crt"].as_str().map(str::to_owned)
        };
        eventually("the CA is published", || {
            read().is_some_and(|found| found != known)
        });
        read().unwrap()
    }

    /// A namespace for replicas to share as their own.
    pub(crate) fn home(&self) -> String {
        let home = format!("{}-home", self.namespace);
        self.direct.create(&objects::namespace(&home)).ok();
        home
    }

    /// A service account with no rights.
    pub(crate) fn service_account(&self, name: &str) -> User {
        self.direct
            .create(&objects::named("v1", "ServiceAccount", name))
            .ok();
        self.token_of(&self.namespace, name)
    }

    pub(crate) fn token_of(&self, namespace: &str, account: &str) -> User {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        let issued = self.direct.post(&path, &json!({"spec": {}})).ok();
        let name = format!("system:serviceaccount:{namespace}:{account}");
        User::with_token(&name, issued["status"]["token"].as_str().unwrap())
    }

    pub(crate) fn make_administrator(&self, user: &User) {
        let subject = json!({"kind": "User", "name": user.name});
        self.direct
            .create(&objects::binding(
                "ClusterRoleBinding",
                &user.name,
                "cluster-admin",
                subject,
            ))
            .ok();
        let client = self.server.client(user);
        eventually("the binding is in force", || {
            client.get("/api/v1/nodes").succeeded()
        });
    }

    /// Defines a namespaced kind `Widget` in a group of this test's own, and gives a sample.
    pub(crate) fn define_widgets(&self, schema: &Value) -> Value {
        let group = format!("{}.example", self.namespace);
        let mut crd = objects::named(
            "apiextensions.k8s.io/v1",
            "CustomResourceDefinition",
            &format!("widgets.{group}"),
        );
        let root = json!({"type": "object", "properties": {"spec": schema}});
        crd["spec"] = json!({
            "group": group, "scope": "Namespaced", "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": root}}],
        });
        self.direct.create(&crd).ok();
        let widget = objects::named(&format!("{group}/v1"), "Widget", "w");
        eventually("widgets are served", || {
            self.direct.get(&objects::collection(&widget)).succeeded()
        });
        widget
    }

    /// Registers an aggregated API that holds a blue `gadget`, and accepts any write.
    pub(crate) fn serve_gadgets(&self) -> Stub {
        let stored = with(
            gadget("blue"),
            json!({"metadata": {"namespace": self.namespace, "uid": "1", "resourceVersion": "7"}}),
        );
        let api = Stub::https(&self.plane.authority, move |request| {
            match request.split([' ', '?']).nth(1).unwrap() {
                "/apis/stub.example/v1" => Answer::Json(
                    200,
                    json!({
                        "apiVersion": "v1", "kind": "APIResourceList", "groupVersion": "stub.example/v1",
                        "resources": [{"name": "gadgets", "singularName": "gadget", "kind": "Gadget", "namespaced": true, "verbs": ["create", "get", "patch"]}],
                    }),
                ),
                target if target.contains("/gadgets") => Answer::Json(200, stored.clone()),
                _ => Answer::Json(404, json!({})),
            }
        });
        self.direct
            .create(&with(
                named("v1", "Service", "api"),
                json!({"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}}),
            ))
            .ok();
        let registration = json!({"spec": {
            "group": "stub.example", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
            "insecureSkipTLSVerify": true, "service": {"namespace": self.namespace, "name": "api", "port": api.port},
        }});
        self.direct
            .create(&with(
                named("apiregistration.k8s.io/v1", "APIService", "v1.stub.example"),
                registration,
            ))
            .ok();
        eventually("the API is served", || {
            self.direct.get(&path(&gadget("blue"))).succeeded()
        });
        api
    }

    /// Puts the Pod `p` on a node whose kubelet logs one line, then holds the log open, and
    /// echoes whatever is sent through a tunnel.
    pub(crate) fn kubelet(&self) -> Stub {
        let kubelet = Stub::https(&self.plane.authority, |request| {
            if request.contains("/containerLogs/") {
                Answer::Endless("started\n")
            } else {
                Answer::Echo
            }
        });
        let mut node = objects::named("v1", "Node", &self.namespace);
        node["status"] = json!({
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port}},
        });
        self.direct.create(&node).ok();
        let mut pod = objects::pod("p");
        pod["spec"]["nodeName"] = self.namespace.clone().into();
        self.direct.post(PODS, &pod).ok();
        kubelet
    }

    /// What the API server has audited under `path`, once that includes a request for which `last` holds.
    pub(crate) fn audited(&self, path: &str, last: impl Fn(&Value) -> bool) -> Vec<Value> {
        let path = self.server.fill(path);
        eventually("the request is audited", || {
            self.plane.audited(&path).iter().any(&last)
        });
        self.plane.audited(&path)
    }
}
