//! `pause`, `resume`, and the recovery that `docs/pause.md` gives.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

const MANUAL: &str = include_str!("../../docs/pause.md");
const PAUSE: &str = "/api/v1/namespaces/kubegate/configmaps/kubegate-pause";
const DRY: &str = "/api/v1/namespaces/{ns}/configmaps?dryRun=All";
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
/// Only the webhook can do this for a direct write.
const MARK: &str = "
- name: mark
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  mutate: {patchStrategicMerge: {metadata: {labels: {marked: 'yes'}}}}
";

/// An installation with every path on, whose webhook the API server calls through a firewall.
struct Site<'a> {
    lab: Lab<'a>,
    firewall: Relay,
    port: u16,
}

impl<'a> Site<'a> {
    fn on(plane: &'a Plane) -> Self {
        plane.install_crds();
        let (lab, port) = (
            Lab::on(plane).with_client_certificates().proxy_only(),
            free_port(),
        );
        lab.direct.apply(&namespace("kubegate")).ok();
        let brief = json!({"spec": {"webhookConfiguration": {"timeoutSeconds": 3}}});
        lab.direct
            .create(&with(lab.policy(&[NO_PINK, MARK].concat()), brief))
            .ok();
        Self {
            lab,
            firewall: Relay::to(port),
            port,
        }
    }

    /// The one that is `called` stands behind the firewall.
    fn replica(&self, is_called: bool) -> Proxy {
        let port = if is_called { self.port } else { free_port() };
        let url = format!("https://127.0.0.1:{}", self.firewall.port);
        let serve = self
            .lab
            .serve()
            .flag("--backstop")
            .set("--webhook-url", &url);
        serve
            .set("--webhook-listen", &format!("127.0.0.1:{port}"))
            .start()
    }

    fn run(&self, user: &User, program: &str, arguments: &[&str]) -> Output {
        let files = &self.lab.files;
        let kubeconfig = files.write(
            "user.kubeconfig",
            self.lab.server.kubeconfig(user).to_string(),
        );
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        command
            .env("HOME", files.path("home"))
            .env("KUBECONFIG", kubeconfig);
        Output::of(command.args(arguments))
    }

    fn kubegate(&self, user: &User, arguments: &str) -> Output {
        self.run(
            user,
            env!("CARGO_BIN_EXE_kubegate"),
            &Vec::from_iter(arguments.split(' ')),
        )
    }

    fn shell(&self, script: &str) {
        self.run(
            &self.lab.plane.admin,
            "bash",
            &["-euo", "pipefail", "-c", script],
        )
        .ok();
    }

    fn direct(&self, color: &str) -> Reply {
        self.lab.direct.post(DRY, &config_map("c", color))
    }

    #[track_caller]
    fn await_enforcement(&self) {
        eventually("the webhook mutates", || {
            self.direct("blue").body["metadata"]["labels"]["marked"] == "yes"
        });
        eventually("a bad write is denied", || self.direct("pink").code == 403);
    }

    #[track_caller]
    fn await_event(&self, reason: &str, text: &str) {
        let events = format!("/api/v1/namespaces/kubegate/events?fieldSelector=reason={reason}");
        eventually(reason, || {
            self.lab.direct.get(&events).ok().to_string().contains(text)
        });
    }

    /// A user with the manual's roles and no others.
    fn operator(&self) -> User {
        let (lab, user) = (&self.lab, self.lab.service_account("operator"));
        let file = lab.files.write("roles.yaml", block("yaml", 0));
        self.shell(&format!(
            "kubectl apply -f {file}
             kubectl create rolebinding operator -n kubegate --role kubegate-pause --user {0}
             kubectl create clusterrolebinding operator --clusterrole kubegate-pause --user {0}",
            user.name
        ));
        eventually("the roles count", || {
            lab.server.client(&user).get(BINDINGS).succeeded()
        });
        user
    }
}

fn block(language: &str, number: usize) -> &'static str {
    let from = MANUAL
        .split(&format!("```{language}\n"))
        .nth(number + 1)
        .unwrap();
    from.split("```").next().unwrap()
}

fn pink(proxy: &Proxy, user: &User) -> Reply {
    proxy.client(user).post(DRY, &config_map("c", "pink"))
}

fn stop(mut proxy: Proxy) {
    proxy.terminate();
    assert!(proxy.exit_status().success());
}

#[test]
fn a_pause_reaches_every_path_and_replica_until_it_is_resumed() {
    let plane = Plane::start(&[]);
    let site = Site::on(&plane);
    let replicas = [site.replica(true), site.replica(false)];
    let operator = site.operator();
    site.await_enforcement();

    site.kubegate(&plane.tom, "pause --for 30m --reason mine")
        .fails_with("forbidden");
    site.kubegate(&operator, "pause --for 25h --reason long")
        .fails_with("at most 24h");
    let other = site.lab.server.client(&operator).post(
        "/api/v1/namespaces/kubegate/configmaps",
        &config_map("c", "red"),
    );
    other.failed(403);

    let said = site
        .kubegate(&operator, "pause --for 30m --reason INC-7")
        .ok();
    assert_mentions(
        &said,
        &["the webhook is suspended", "the backstop is suspended"],
    );
    assert_eq!(said.matches("is paused").count(), 2, "{said}");
    let data = site.lab.direct.get(PAUSE).ok()["data"].clone();
    let record = format!(
        "paused until {} by {}: INC-7",
        data["until"].as_str().unwrap(),
        operator.name
    );
    let through = replicas
        .iter()
        .flat_map(|proxy| site.lab.developers().map(|user| pink(proxy, user)));
    for reply in through.chain([site.direct("pink")]) {
        assert_eq!(
            reply.warnings().matches(&record).count(),
            1,
            "{}",
            reply.warnings()
        );
        assert_eq!(reply.ok()["metadata"]["labels"], Value::Null);
    }
    assert_eq!(pink(&replicas[0], &operator).warnings(), "");
    for proxy in &replicas {
        proxy.logged(&["WARN", "enforcement is paused", &operator.name, "INC-7"]);
        assert_mentions(
            &proxy.metrics(),
            &[
                "kubegate_paused 1",
                "paused_requests_total{path=\"proxy\"} 2",
            ],
        );
    }
    site.await_event("EnforcementPaused", &record);
    let diagnosis: Value =
        serde_json::from_str(&site.kubegate(&plane.admin, "doctor --output json").ok()).unwrap();
    assert_mentions(&diagnosis["checks"].to_string(), &[&record]);
    assert_eq!(diagnosis["rules"][0]["paths"], json!([]));

    assert_mentions(
        &site.kubegate(&operator, "resume").ok(),
        &["the webhook enforces", "the backstop enforces"],
    );
    site.direct("pink").failed(403);
    for proxy in &replicas {
        pink(proxy, &plane.carol).denied_by("no-pink");
        assert_mentions(&proxy.metrics(), &["kubegate_paused 0"]);
    }
    site.await_enforcement();
    site.await_event("EnforcementResumed", "ended early");
    assert_mentions(
        &site.kubegate(&operator, "resume").ok(),
        &["no pause was in force"],
    );
}

#[test]
fn a_pause_gets_past_a_firewall_and_ends_by_itself_across_a_restart() {
    let plane = Plane::start(&[]);
    let mut site = Site::on(&plane);
    let (proxy, operator) = (site.replica(true), site.operator());
    site.await_enforcement();
    site.firewall.swallow();
    assert_mentions(site.direct("blue").failed(500), &["failed calling webhook"]);

    site.kubegate(&operator, "pause --for 1h --reason firewall")
        .ok();
    site.direct("pink").ok();
    pink(&proxy, &plane.tom).ok();
    eventually("no write waits for the webhook", || {
        let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/kubegate";
        site.lab
            .direct
            .get(path)
            .ok()
            .to_string()
            .contains("not-paused")
    });

    drop(proxy);
    let proxy = site.replica(true);
    assert_mentions(&pink(&proxy, &plane.carol).warnings(), &["firewall"]);
    let soon = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(3);
    site.lab
        .direct
        .merge(PAUSE, &json!({"data": {"until": soon.to_string()}}))
        .ok();
    eventually("the proxy enforces", || {
        pink(&proxy, &plane.carol).code == 403
    });
    site.await_event("EnforcementResumed", "ran out");
    eventually("the webhook fails closed again", || {
        site.direct("blue").code == 500
    });
    site.firewall.restore();
    site.await_enforcement();

    for (until, problem) in [
        ("tomorrow", "not a time"),
        ("2999-01-01T00:00:00Z", "over 24h"),
    ] {
        site.lab
            .direct
            .merge(PAUSE, &json!({"data": {"until": until}}))
            .ok();
        proxy.logged(&["WARN", "pauses nothing", problem]);
        site.await_event("PauseMalformed", problem);
        pink(&proxy, &plane.carol).denied_by("no-pink");
    }
    eventually("the canary arrives", || {
        proxy.metrics().contains("webhook_reachable 1")
    });
    assert_mentions(
        &site.kubegate(&plane.admin, "doctor").ok(),
        &["pauses nothing"],
    );
}

#[test]
fn kubectl_alone_recovers_a_cluster_whose_replicas_are_down() {
    let plane = Plane::start(&[]);
    let site = Site::on(&plane);
    let proxy = site.replica(true);
    site.await_enforcement();
    drop(proxy);
    assert_mentions(site.direct("blue").failed(500), &["failed calling webhook"]);

    site.shell(block("sh", 0));
    eventually("writes pass", || site.direct("pink").succeeded());

    let proxy = site.replica(true);
    proxy.logged(&["this replica leads"]);
    assert_mentions(&pink(&proxy, &plane.tom).warnings(), &["kubegate is down"]);
    site.kubegate(&plane.admin, "doctor")
        .fails_with("enforcement is paused");
    site.direct("pink").ok();
    assert_eq!(site.lab.direct.get(BINDINGS).ok()["items"], json!([]));

    site.shell(block("sh", 1));
    site.await_enforcement();
    pink(&proxy, &plane.carol).denied_by("no-pink");
}

#[test]
fn with_no_replica_the_commands_say_what_is_left() {
    let plane = Plane::start(&[]);
    let site = Site::on(&plane);
    let (proxy, operator) = (site.replica(true), site.operator());
    site.await_enforcement();
    stop(proxy);

    let pause = "pause --for 1h --reason down";
    site.kubegate(&operator, pause)
        .fails_with("the webhook still enforces");
    assert_mentions(
        &site.kubegate(&plane.admin, pause).ok(),
        &["stays so, even past the end"],
    );
    site.direct("pink").ok();

    site.kubegate(&operator, "resume")
        .fails_with("the backstop is still suspended");
    site.kubegate(&plane.admin, "doctor")
        .fails_with("the pause is over, but the webhook stays suspended");
    let _proxy = site.replica(true);
    site.await_enforcement();
}

#[test]
fn a_proxy_without_its_policies_can_be_paused_through_itself() {
    let lab = Lab::new().with_client_certificates().proxy_only();
    let (home, account) = (lab.home(), lab.service_account("half-blind"));
    let grant = binding(
        "RoleBinding",
        "own",
        "cluster-admin",
        json!({"kind": "User", "name": account.name}),
    );
    lab.direct
        .post(
            &format!("/apis/rbac.authorization.k8s.io/v1/namespaces/{home}/rolebindings"),
            &grant,
        )
        .ok();
    let serve = lab.serve().set("--namespace", &home);
    let proxy = serve
        .kubeconfig(&lab.server.kubeconfig(&account))
        .start_unready();
    pink(&proxy, &lab.plane.tom).failed(503);

    let user = lab.service_account("administrator");
    lab.make_administrator(&user);
    let kubeconfig = lab
        .files
        .write("through.kubeconfig", proxy.kubeconfig(&user).to_string());
    let instances = format!("/api/v1/namespaces/{home}/configmaps/kubegate-instances");
    eventually("the replica reports", || lab.direct.exists(&instances));
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubegate"));
    command.args(["pause", "--for=5m", "--reason=stuck", "--namespace", &home]);
    Output::of(command.args(["--kubeconfig", &kubeconfig])).ok();
    pink(&proxy, &lab.plane.tom).ok();
}

#[test]
fn a_policy_cannot_pause_with_our_rights_and_an_observers_stores_nothing() {
    const COPY: &str = "
- name: copy
  match: {any: [{resources: {kinds: [ConfigMap], namespaces: ['{ns}']}}]}
  context:
    - name: made
      apiCall:
        method: POST
        urlPath: /api/v1/namespaces/HOME/configmaps
        data: [{key: metadata, value: {name: '{{ request.object.metadata.name }}'}}]
  validate: {deny: {conditions: {all: [{key: '{{ made.kind }}', operator: NotEquals, value: ConfigMap}]}}}
";
    let lab = Lab::new().with_client_certificates().proxy_only();
    let home = lab.home();
    let rules = COPY.replace("HOME", &home);
    let serve = || {
        let serve = lab.serve().set("--allow-api-call", "configmaps");
        serve.set("--namespace", &home).rules(&rules)
    };
    let write = |proxy: &Proxy, name: &str| {
        let reply = (proxy.client(&lab.plane.tom)).create(&config_map(name, "blue"));
        let copy = format!("/api/v1/namespaces/{home}/configmaps/{name}");
        (reply, lab.direct.exists(&copy))
    };
    let proxy = serve().start();
    assert!(write(&proxy, "plain").1);
    let (reply, is_copied) = write(&proxy, "kubegate-pause");
    assert_mentions(reply.failed(403), &["may not create kubegate-pause"]);
    assert!(!is_copied);

    let (reply, is_copied) = write(&serve().flag("--observe").start(), "observed");
    assert!(reply.succeeded() && !is_copied, "{reply}");
    assert_mentions(&reply.warnings(), &["would deny"]);
}
