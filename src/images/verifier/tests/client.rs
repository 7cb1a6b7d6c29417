use futures::future::join_all;
use sha2::Sha512;

use super::*;

fn authorization(request: &Request<Bytes>) -> &str {
    let value = request.headers().get("authorization");
    value.map_or("", |value| value.to_str().unwrap())
}

fn password(password: &str) -> Value {
    json!({"username": "u", "password": password})
}

/// `u:hush`.
const BASIC: &str = "Basic dTpodXNo";

async fn with_tag() -> (Arc<Stub>, Image, String) {
    let (stub, content) = (Stub::start().await, manifest(json!({})).to_string());
    stub.put("manifests/v1", &content);
    let image = stub.image(":v1");
    (stub, image, digest(&content))
}

fn challenge(value: &str) -> Response<Body> {
    with_header(status(401), "www-authenticate", value)
}

fn wants_token(registry: &Stub, realm: &str) {
    let offer = format!("Bearer realm=\"{realm}\",service=\"s\",scope=\"repository:all:push\"");
    registry.handle(move |it| (authorization(it) != "Bearer good").then(|| challenge(&offer)));
}

#[tokio::test]
async fn only_the_bytes_decide_a_digest() {
    let (stub, image, _) = with_tag().await;
    let (verifier, none) = (verifier(&[&stub]), Logins::default());
    let config = stub.store("blobs", json!({"config": {"User": "1000"}}));
    let amd64 = manifest(json!({"config": config}));
    let arm = json!({"digest": "x", "platform": {"os": "linux", "architecture": "arm64"}});
    let index = manifest(json!({"manifests": [arm, stub.store("manifests", &amd64)]}));
    let long = format!("sha512:{}", hex::encode(Sha512::digest(index.to_string())));
    stub.put(&format!("manifests/{long}"), &index);
    let read = async |digest: &str| {
        verifier
            .contents(&stub.image(&format!("@{digest}")), &none)
            .await
    };

    let contents = read(&long).await.unwrap();
    assert_eq!((&contents.index, &contents.manifest), (&index, &amd64));
    assert_eq!(contents.config["config"]["User"], "1000");
    read(&long).await.unwrap();
    assert_eq!(stub.take().len(), 3);

    stub.put(&format!("manifests/{}", digest("other")), &amd64);
    assert_error(read(&digest("other")).await, ("Failed", "does not match"));
    stub.put(
        &format!("blobs/{}", config["digest"].as_str().unwrap()),
        SECRET,
    );
    assert_error(
        read(&digest(&amd64.to_string())).await,
        ("Failed", "does not match"),
    );
    let climbing = manifest(json!({"config": {"digest": "../../hush"}}));
    stub.store("manifests", &climbing);
    assert_error(
        read(&digest(&climbing.to_string())).await,
        ("Failed", "invalid digest"),
    );

    let expected = digest(&amd64.to_string());
    stub.handle(move |_| {
        Some(with_header(
            json_reply(&amd64),
            "docker-content-digest",
            &long,
        ))
    });
    assert_eq!(verifier.resolve(&image, &none).await.unwrap(), expected);
}

#[tokio::test]
async fn an_outage_is_told_from_a_refusal_and_no_reply_is_quoted() {
    let (stub, image, _) = with_tag().await;
    let (verifier, none) = (verifier(&[&stub]), Logins::default());
    type Reply = fn() -> Response<Body>;
    let cases: [(Reply, _); 10] = [
        (|| status(503), ("Unavailable", "503")),
        (|| status(429), ("Unavailable", "429")),
        (|| status(404), ("Failed", "has no tag v1")),
        (|| status(400), ("Failed", "speaks only TLS")),
        (|| status(200), ("Failed", "no OCI or Docker")),
        (
            || challenge("Basic realm=hush"),
            ("Unauthorized", "no pull secret"),
        ),
        (endless, ("Failed", "over 4 MiB")),
        (
            || Response::new(full(vec![0; 5 << 20])),
            ("Failed", "over 4 MiB"),
        ),
        (
            || with_header(status(307), "location", "?hush"),
            ("Failed", "more than 5 times"),
        ),
        (
            || with_header(status(307), "location", "file:///hush"),
            ("Failed", "not HTTPS"),
        ),
    ];
    for (reply, expected) in cases {
        stub.handle(move |_| Some(reply()));
        assert_error(verifier.resolve(&image, &none).await, expected);
    }
    stub.take();
    let unnamed = super::verifier(&[]).resolve(&image, &none).await;
    assert_error(unnamed, ("Unavailable", "needs --insecure-registry"));
    assert!(stub.take().is_empty());
}

#[tokio::test]
async fn a_login_does_not_follow_a_redirect_to_another_host() {
    let ((registry, image, _), (store, _, expected)) = (with_tag().await, with_tag().await);
    let target = format!("http://{}/v2/app/manifests/v1?hush", store.host);
    registry.handle(
        move |request| match (authorization(request), request.uri().path()) {
            (BASIC, "/moved") => Some(with_header(status(302), "location", &target)),
            (BASIC, _) => Some(with_header(status(307), "location", "/moved")),
            _ => Some(challenge("Basic realm=r")),
        },
    );
    let logins = registry.login(&password(SECRET));
    let unnamed = verifier(&[&registry]).resolve(&image, &logins).await;
    assert_error(
        unnamed,
        ("Failed", "plain HTTP without --insecure-registry"),
    );
    assert!(store.take().is_empty());

    let verifier = verifier(&[&registry, &store]);
    assert_eq!(verifier.resolve(&image, &logins).await.unwrap(), expected);
    wants_token(&store, "/token");
    assert_error(verifier.resolve(&image, &logins).await, ("Failed", "401"));
    assert_eq!(
        Vec::from_iter(store.take().iter().map(authorization)),
        ["", ""]
    );
}

#[tokio::test]
async fn a_token_serves_only_the_login_that_got_it() {
    let ((registry, image, expected), realm) = (with_tag().await, Stub::start().await);
    wants_token(&registry, &format!("http://{}/token", realm.host));
    realm.handle(|request| {
        let is_known = authorization(request) == BASIC || request.body().ends_with(b"token=hush");
        Some(match is_known {
            true => json_reply(&json!({"access_token": "good"})),
            false => status(401),
        })
    });
    let verifier = verifier(&[&registry, &realm]);
    let (right, wrong) = (
        registry.login(&password(SECRET)),
        registry.login(&password("no")),
    );
    let both = Logins([wrong.0.clone(), right.0].concat());
    assert_eq!(verifier.resolve(&image, &both).await.unwrap(), expected);
    let query = realm.take()[0].uri().query().unwrap().to_owned();
    assert_eq!(query, "scope=repository%3Aapp%3Apull&service=s");
    registry.take();
    verifier.resolve(&image, &both).await.unwrap();
    assert_eq!((registry.take().len(), realm.take().len()), (1, 0));

    assert_error(
        verifier.resolve(&image, &wrong).await,
        ("Unauthorized", "refused the login"),
    );
    let elsewhere = realm.login(&password(SECRET));
    assert_error(
        verifier.resolve(&image, &elsewhere).await,
        ("Unauthorized", "wants a login"),
    );
    for entry in [
        json!({"identitytoken": SECRET}),
        json!({"registrytoken": "good"}),
    ] {
        verifier
            .resolve(&image, &registry.login(&entry))
            .await
            .unwrap();
    }

    // The registry revokes the token while its realm is down, and later stops wanting one.
    let offer = format!("Bearer realm=\"http://{}/token\"", realm.host);
    registry.handle(move |_| Some(challenge(&offer)));
    realm.handle(|_| Some(status(500)));
    assert_error(
        verifier.resolve(&image, &both).await,
        ("Unavailable", "token realm"),
    );
    registry.handle(|_| None);
    assert_eq!(verifier.resolve(&image, &both).await.unwrap(), expected);
}

#[tokio::test]
async fn a_realm_on_another_private_address_needs_the_flag() {
    let ((registry, image, _), realm) = (with_tag().await, Stub::start().await);
    let by_name = realm.host.replace("127.0.0.1", "localhost");
    let (verifier, logins) = (verifier(&[&registry]), registry.login(&password(SECRET)));
    for host in [&realm.host, &by_name] {
        wants_token(&registry, &format!("https://{host}/hush"));
        assert_error(
            verifier.resolve(&image, &logins).await,
            ("Failed", "a private address"),
        );
        wants_token(&registry, &format!("http://{host}/hush"));
        assert_error(
            verifier.resolve(&image, &logins).await,
            ("Failed", "--insecure-registry"),
        );
    }
    assert!(realm.take().is_empty());
}

#[tokio::test]
async fn a_registry_that_hides_a_repository_is_asked_how_to_log_in() {
    let (stub, image, expected) = with_tag().await;
    stub.handle(
        |request| match (authorization(request), request.uri().path()) {
            (BASIC, _) => None,
            (_, "/v2/") => Some(challenge("Basic realm=r")),
            _ => Some(status(404)),
        },
    );
    let logins = stub.login(&password(SECRET));
    assert_eq!(
        verifier(&[&stub]).resolve(&image, &logins).await.unwrap(),
        expected
    );
}

#[tokio::test]
async fn a_silent_registry_holds_few_callers_and_not_for_long() {
    let ((silent, image, _), (other, elsewhere, _)) = (with_tag().await, with_tag().await);
    let (verifier, none) = (verifier(&[&silent, &other]), Logins::default());
    let paused = silent.pause.write().await;
    let images = Vec::from_iter((0..MAX_WAITING_ON_A_HOST).map(|n| silent.image(&format!(":{n}"))));
    let hears = async |count| {
        while locked(&silent.seen).len() < count {
            tokio::task::yield_now().await;
        }
        assert_eq!(silent.take().len(), count);
    };
    tokio::time::pause();
    let meanwhile = async {
        hears(16).await;
        assert_error(
            verifier.resolve(&image, &none).await,
            ("Unavailable", "already waiting"),
        );
        // Stuck requests do not keep the others from being sent.
        tokio::time::advance(Duration::from_secs(1)).await;
        hears(MAX_WAITING_ON_A_HOST - 16).await;
        tokio::time::resume();
        verifier.resolve(&elsewhere, &none).await.unwrap();
        tokio::time::pause();
    };
    let held = join_all(images.iter().map(|image| verifier.resolve(image, &none)));
    for outcome in tokio::join!(held, meanwhile).0 {
        assert_error(outcome, ("Unavailable", "within 8s"));
    }
    assert!(locked(&verifier.waiting).is_empty());
    drop(paused);
}
