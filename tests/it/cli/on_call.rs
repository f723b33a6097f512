//! Labels, decoded results, and settling many keys.

use axum::routing::post;
use onceward::{Policy, Quota};
use onceward_http::{Disposition, IdempotencyLayer};
use onceward_testkit::{fingerprint, recovered};
use serde_json::{Value, json};
use tower::ServiceExt;

use super::*;

impl Scene {
    /// Adds a finished and an abandoned key of `run`, and of the layer, for the tenant `api`.
    fn with_each_form() -> Self {
        let scene = Self::new();
        let store = scene.open(Store::builder());
        let tenant = store.tenant("api").unwrap();
        tenant
            .run("typed", &1, async |_| Ok(json!({"id": 7})))
            .operation("pay")
            .blocking()
            .unwrap();
        let cut_off = tenant.run("typed stuck", &[1], async |attempt| {
            attempt.step("charge", async |_| Ok("ch_1".to_owned())).await?;
            attempt.step("mail", async |_| Err::<(), _>("down".into())).await
        });
        assert!(cut_off.operation("pay").store_request().blocking().is_err());
        let routes = axum::Router::new()
            .route("/paid", post(async || (http::StatusCode::CREATED, "paid\x1b[2J")))
            .route("/lost", post(async || axum::Extension(Disposition::Abandon)))
            .layer(IdempotencyLayer::new(store, |_| Some("api".into())));
        let (app, runtime) =
            (axum::Router::new().nest("/v1", routes), tokio::runtime::Runtime::new());
        for (key, path) in [("http", "/v1/paid?token=1"), ("http stuck", "/v1/lost")] {
            let request = http::Request::post(path).header("idempotency-key", format!("{key:?}"));
            let sent = app.clone().oneshot(request.body(axum::body::Body::empty()).unwrap());
            runtime.as_ref().unwrap().block_on(sent).unwrap();
        }
        scene
    }

    /// Runs a command on the store. Its arguments are separated by commas.
    fn run(&self, words: &str) -> ToolRun {
        let mut words: Vec<std::ffi::OsString> = words.split(',').map(Into::into).collect();
        words.insert(1, self.store.clone().into());
        tool_with(words.iter().map(|word| &**word))
    }

    fn in_doubt(&self) -> Value {
        self.run("stats,--json").json()[0]["keys_in_doubt"].clone()
    }
}

#[test]
fn get_shows_the_label_and_decodes_each_form() {
    let scene = Scene::with_each_form();
    let get =
        |key: &str| scene.run(&format!("get,api,{key},--show-result,--json")).json().remove(0);
    let (http, typed, stuck) = (get("http"), get("typed"), get("typed stuck"));
    assert_eq!(
        json!([http["label"], http["http_status"], http["http_body"], http["http_headers"][0]]),
        json!(["POST /v1/paid", 201, "paid\x1b[2J", ["content-type", "text/plain; charset=utf-8"]])
    );
    assert_eq!(json!([typed["label"], typed["value"]]), json!(["pay", {"id": 7}]));
    let steps = stuck["steps"].as_array().unwrap().iter();
    let steps: Value =
        steps.map(|step| json!([step["name"], step["done"], step["value"]])).collect();
    assert_eq!(
        json!([stuck["request"], steps]),
        json!(["[1]", [["charge", true, "ch_1"], ["mail", false, null]]])
    );

    let for_people = scene.run("get,api,http,--show-result").out;
    assert!(for_people.contains(r"paid\u{1b}[2J") && !for_people.contains("OWH1"), "{for_people}");
    assert!(scene.run("list,--label,POST /v1/l").out.contains("http stuck"));
    assert_eq!(scene.run("list,--label,POST,--json").json().len(), 2);
}

#[test]
fn a_label_is_cut_kept_by_a_takeover_and_can_be_turned_off() {
    let tenant = Store::builder().labels(false).in_memory().unwrap().tenant("shop").unwrap();
    let label = |key| tenant.get(key).blocking().unwrap().unwrap().label().map(String::from);
    tenant.run("typed", &1, async |_| Ok(2)).operation("pay").blocking().unwrap();
    drop(tenant.claim("own", fingerprint()).label("€".repeat(100)).blocking());
    recovered(claim(&tenant, "own")).complete("").blocking().unwrap();
    assert_eq!((label("typed"), label("own")), (None, Some("€".repeat(66))));
}

#[test]
fn stats_count_the_keys_in_doubt_for_each_tenant() {
    let scene = Scene::with_each_form();
    let service = scene.open(Store::builder().admin_socket(true));
    service.set_policy("shop", Policy::new().quota(Quota::new().keys(9))).unwrap();
    let stats = scene.run("stats,--json").json().remove(0);
    assert!(stats["keys_in_doubt"] == 3 && stats["oldest_in_doubt_seconds"].as_f64() > Some(0.0));
    let tenants = scene.run("stats,--by-tenant,--json").json().into_iter();
    let shown =
        tenants.map(|it| json!([it["tenant"], it["keys"], it["keys_in_doubt"], it["quota_keys"]]));
    assert_eq!(Value::from_iter(shown), json!([["api", 4, 2, null], ["shop", 4, 1, 9]]));
}

#[test]
fn a_result_of_the_wrong_form_is_refused_before_any_key_changes() {
    let scene = Scene::with_each_form();
    for (keys, form, remedy) in [
        ("api,http stuck", "--typed,--result,{}", "--http-status"),
        ("api,http stuck", "--raw,--result,ok", "--http-status"),
        ("api,typed stuck", "--http-status,200,--result,{}", "--typed"),
        ("api,typed stuck", "--raw,--result,ok", "--typed"),
        ("shop,stuck", "--http-status,200,--result,ok", "--raw"),
        ("--tenant,api", "--typed,--result,{}", "--form"),
    ] {
        scene.run(&format!("resolve,{keys},--complete,{form},--yes")).assert_failed(2, remedy);
    }
    assert_eq!(scene.in_doubt(), 3);

    // An export keeps the form.
    let (copy, export) =
        (Scene { store: scene.path("copy"), root: scratch() }, scene.path("export"));
    scene.run(&format!("export,{},--json", export.display())).json();
    copy.run(&format!("import,{},--json", export.display())).json();
    let resolve = "resolve,--form,typed,--complete,--typed,--result,{},--yes,--json";
    assert_eq!(copy.run(resolve).json()[0]["resolved_keys"], 1);
}

#[test]
fn filters_choose_abandoned_keys_and_a_dry_run_changes_nothing() {
    let scene = Scene::with_each_form();
    let before = files_in(&scene.store);
    assert_eq!(
        scene
            .run("resolve,--tenant,api,--forget,--even-with-progress,--dry-run,--json")
            .json()
            .len(),
        2
    );
    assert!(files_in(&scene.store) == before);
    scene.run("resolve,--forget,--yes").assert_failed(2, "required");
    scene
        .run("resolve,--tenant,api,--forget,--even-with-progress")
        .assert_failed(6, "2 keys are in doubt");
    scene.run("resolve,--tenant,apo,--forget,--yes").assert_failed(3, "no unfinished key");
    scene.run("resolve,--status,completed,--forget,--yes").assert_failed(2, "never replaced");

    let service = scene.open(Store::builder().admin_socket(true));
    let running = claimed(claim(&service.tenant("api").unwrap(), "running"));
    assert_eq!(
        scene.run("resolve,--tenant,api,--forget,--even-with-progress,--yes,--json").json()[0]["resolved_keys"],
        2
    );
    running.complete("").blocking().unwrap();
    assert_eq!(scene.in_doubt(), 1);
}

#[test]
fn a_listed_key_gets_its_own_result_unless_it_has_changed_since() {
    let scene = Scene::new();
    let tenant = scene.open(Store::builder().admin_socket(true)).tenant("shop").unwrap();
    [&b"\xff"[..], b"retried"].into_iter().for_each(|key| drop(claim(&tenant, key)));
    let mut lines = scene.run("list,--unfinished,--json").json();
    lines
        .iter_mut()
        .filter(|line| line["key"] == "stuck")
        .for_each(|line| line["result"] = json!("own"));
    drop(recovered(claim(&tenant, "retried")));
    let resolve = |lines: &[String], how: &str| {
        std::fs::write(scene.path("keys"), format!("\u{feff}{}\r\n\r\n", lines.join("\r\n")))
            .unwrap();
        scene.run(&format!("resolve,--from,{},{how},--yes", scene.path("keys").display()))
    };
    let lines: Vec<_> = lines.iter().map(Value::to_string).collect();
    let common = "--complete,--raw,--result,common";
    resolve(&[&lines[..], &["{".into()]].concat(), common).assert_failed(2, "line 4: EOF");
    resolve(&[format!("[{}]", lines.join(","))], common).assert_failed(1, "JSON array");
    resolve(&lines, "--complete,--raw").assert_failed(2, "has no result");
    resolve(&lines, "--forget,--even-with-progress").assert_failed(2, "has a result");
    assert_eq!(scene.in_doubt(), 3);

    resolve(&lines, common).assert_failed(7, "1 keys had changed");
    let results = [&b"stuck"[..], b"\xff", b"retried"].map(|key| result_of(&tenant, key));
    assert_eq!(results, [Some(b"own".into()), Some(b"common".into()), None]);
}

#[test]
fn forget_asks_first_and_takes_only_a_finished_key() {
    let scene = Scene::new();
    scene.run("forget,shop,done").assert_failed(6, "run its work again");
    scene.run("forget,shop,stuck,--yes").assert_failed(1, "use `resolve`");
    scene.run("forget,shop,done,--yes,--json").json();
    scene.run("forget,shop,done,--yes").assert_failed(3, "has no key");
}

#[test]
fn a_listing_shows_the_keys_that_steps_sent_and_such_work_is_not_forgotten_in_bulk() {
    let scene = Scene::with_each_form();
    let listed = scene.run("list,--unfinished,--form,typed,--json").json().remove(0);
    let record = scene.open(Store::builder()).tenant("api").unwrap().get("typed stuck").blocking();
    let sent = &record.unwrap().unwrap().steps()[0].downstream_key;
    assert_eq!(listed["steps"][0], json!({"name": "charge", "downstream_key": sent, "done": true}));
    scene.run("resolve,--tenant,api,--forget,--yes").assert_failed(2, "--even-with-progress");
    assert_eq!(scene.in_doubt(), 3);
}

#[test]
fn null_is_a_result_and_an_owner_that_went_on_after_the_listing_is_left_alone() {
    let scene = Scene::new();
    let tenant = scene.open(Store::builder().admin_socket(true)).tenant("shop").unwrap();
    let running = claimed(claim(&tenant, "running"));
    let mut lines = scene.run("list,--unfinished,--json").json();
    drop(running);
    lines.iter_mut().for_each(|line| line["result"] = Value::Null);
    std::fs::write(scene.path("keys"), format!("{}\n{}", lines[0], lines[1])).unwrap();
    let resolve =
        format!("resolve,--from,{},--complete,--typed,--result,1,-y", scene.path("keys").display());
    scene.run(&resolve).assert_failed(7, "1 keys had changed");
    assert_eq!(
        ["stuck", "running"].map(|key| result_of(&tenant, key)),
        [Some(b"null".into()), None]
    );
}

#[test]
fn one_key_is_guarded_as_many_are() {
    let scene = Scene::with_each_form();
    scene.run("resolve,api,typed stuck,--forget,-y").assert_failed(2, "--even-with-progress");
    scene
        .run("resolve,api,http stuck,--complete,--grpc-status,OK,--result,,-y")
        .assert_failed(2, "--http-status");
    let service = scene.open(Store::builder().admin_socket(true));
    let _owner = claimed(claim(&service.tenant("api").unwrap(), "running"));
    scene.run("resolve,api,running,--forget,-y").assert_failed(2, "--unfinished");
    scene.run("resolve,api,running,--forget,--unfinished,-y,--json").json();
    scene.run("resolve,api,typed stuck,--forget,--even-with-progress,-y,--json").json();
}

#[test]
fn no_downstream_key_is_shown_that_the_gateway_never_got() {
    let (scene, keys) = (Scene::new(), [[1; 32], [2; 32]]);
    let open = |key| scene.open(crate::encryption::with_key(key).admin_socket(true));
    let (service, sent) = (open(keys[0]), parking_lot::Mutex::new(String::new()));
    let tenant = service.tenant("api").unwrap();
    let cut_off = tenant.run("key", &1, async |attempt| {
        let charge = async |key| {
            *sent.lock() = key;
            Err::<(), _>("hung up".into())
        };
        attempt.step("charge", charge).await
    });
    assert!(cut_off.blocking().is_err());
    let get = || scene.run("get,api,key,--json").json().remove(0);
    assert!(
        get()["downstream_key"].is_null() && get()["steps"][0]["downstream_key"] == *sent.lock()
    );
    service.close().blocking().unwrap();
    let hidden = get();
    assert!(hidden["downstream_key"].is_null() && hidden["key_for_calls_outside_steps"].is_null());
    assert!(hidden["hidden"].as_str().unwrap().contains("--key-file"));

    let rotated_too_soon = open(keys[1]);
    complete(&rotated_too_soon.tenant("api").unwrap(), "new", "");
    let stats = scene.run("stats,--json").json().remove(0);
    let needed = stats["encryption_keys_needed"].as_array().unwrap();
    let missing = needed.iter().find(|key| key["in_keyring"] == false).unwrap();
    assert_eq!(
        (needed.len(), &missing["id"], &missing["records"]),
        (2, &hidden["encrypted_with"], &1.into())
    );
    assert!(
        missing["until"].is_null()
            && stats["health"].as_str().unwrap().contains("needs the encryption key")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn results_from_another_system_are_imported_as_their_reader_expects_them() {
    let scene = Scene::new();
    let import = |key: &str, result: &str, options: &str| {
        let line = json!({"tenant": "api", "key": key, "status": "completed", "result": result, "expires_at": "2100-01-01T00:00:00Z"});
        std::fs::write(scene.path("old.jsonl"), format!("{line}\r\n")).unwrap();
        scene.run(&format!("import,{},--json{options}", scene.path("old.jsonl").display()))
    };
    import("http", r#"{"id":1}"#, ",--http-status,201,--header,Content-Type: application/json")
        .json();
    import("typed", "not JSON", ",--typed").assert_failed(7, "line 1: the result is not JSON");
    import("typed", "7", ",--typed").json();
    assert!(import("raw", "bytes", "").err.contains("--http-status"));

    let store = scene.open(Store::builder());
    assert_eq!(
        store.tenant("api").unwrap().run("typed", &0, async |_| Ok(0)).await.unwrap().value,
        7
    );
    let app = axum::Router::new().layer(IdempotencyLayer::new(store, |_| Some("api".into())));
    let request = http::Request::post("/").header("idempotency-key", "http");
    let (parts, body) =
        app.oneshot(request.body(axum::body::Body::empty()).unwrap()).await.unwrap().into_parts();
    assert!(parts.status == 201 && parts.headers["content-type"] == "application/json");
    assert_eq!(axum::body::to_bytes(body, 99).await.unwrap(), r#"{"id":1}"#);
}
