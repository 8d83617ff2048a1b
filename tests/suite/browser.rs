//! The web page in headless Chromium, driven through its debugging pipe.

#![cfg(unix)]

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::common::*;

struct Browser {
    child: Child,
    replies: BufReader<ChildStdout>,
    session: Option<Value>,
    events: Vec<Value>,
}

impl Browser {
    /// `None` if Chromium is not installed, which only CI counts as a failure.
    fn open(desk: &Desk, page: &str) -> Option<Self> {
        let runs =
            |name: &&str| Command::new(name).arg("--version").output().is_ok_and(|output| output.status.success());
        let Some(program) = ["chromium", "chromium-browser", "google-chrome"].into_iter().find(runs) else {
            assert!(std::env::var_os("CI").is_none(), "Chromium is not installed");
            let _ = writeln!(std::io::stderr(), "skipped: Chromium is not installed");
            return None;
        };
        let flags = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --disable-background-networking --no-first-run \
                     --host-resolver-rules='MAP * ~NOTFOUND' --window-size=1200,900 --user-data-dir=profile --remote-debugging-pipe";
        let mut shell = desk.program("sh");
        shell.args(["-c", &format!("exec {program} {flags} about:blank 3<&0 4>&1 >/dev/null 2>&1")]);
        let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut browser =
            Self { replies: BufReader::new(child.stdout.take().unwrap()), child, session: None, events: Vec::new() };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].clone();
        browser.session = Some(
            browser.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))["sessionId"].clone(),
        );
        ["Runtime", "Log", "Network", "Page"]
            .iter()
            .for_each(|domain| drop(browser.call(&format!("{domain}.enable"), json!({}))));
        browser.call("Page.navigate", json!({"url": format!("file://{}", desk.path(page).display())}));
        wait_until("the page loads", || {
            browser.value("location.protocol == 'file:' && document.readyState == 'complete'") == true
        });
        Some(browser)
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut message = json!({"id": 1, "method": method, "params": params});
        self.session.iter().for_each(|session| message["sessionId"] = session.clone());
        write!(self.child.stdin.as_mut().unwrap(), "{message}\0").unwrap();
        loop {
            let mut bytes = Vec::new();
            assert!(self.replies.read_until(0, &mut bytes).unwrap() > 0, "Chromium has gone");
            let reply: Value = serde_json::from_slice(&bytes[..bytes.len() - 1]).unwrap();
            if reply["id"] == 1 {
                return reply["result"].clone();
            }
            self.events.push(reply);
        }
    }

    fn value(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true}))["result"]["value"].clone()
    }

    /// No error or message reached the console, no dialog opened, and nothing but the page itself was requested.
    fn assert_quiet(&mut self) {
        self.value("0");
        let of = |method: &'static str| self.events.iter().filter(move |event| event["method"] == method);
        for method in
            ["Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded", "Page.javascriptDialogOpening"]
        {
            assert_eq!(of(method).next(), None);
        }
        let urls = of("Network.requestWillBeSent").map(|event| text(&event["params"]["request"]["url"]));
        let urls: Vec<&str> = urls.filter(|url| *url != "data:,").collect();
        assert!(urls.len() == 1 && urls[0].starts_with("file:"), "{urls:?}");
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium quits when its pipe closes.
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

#[test]
fn the_slider_lights_the_lines_and_hovering_shows_a_cells_value() {
    let desk = Desk::new();
    let result =
        desk.json("relay --model @qwen3 --adapter @adapter.safetensors --depth 3 --n 120 --target ancestor:1 --out r");
    let Some(mut browser) = Browser::open(&desk, "r/report.html") else { return };
    let mut counts = Vec::new();
    browser.value("document.querySelector('input').focus()");
    for (layer, key, code) in [(4, "End", 35), (0, "Home", 36), (1, "ArrowRight", 39)] {
        browser
            .call("Input.dispatchKeyEvent", json!({"type": "rawKeyDown", "key": key, "windowsVirtualKeyCode": code}));
        let readable =
            |grid: &Value| list(&grid["accuracy"]).iter().filter(|row| row[layer].as_f64().unwrap() >= 0.75).count();
        counts.push(list(&result["grids"]).iter().map(readable).collect::<Vec<_>>());
        assert_eq!(browser.value("document.querySelector('output').value"), layer.to_string());
        assert_eq!(
            browser.value(
                "[...document.querySelectorAll('.sides > div')].map(side => side.querySelectorAll('.lit').length)"
            ),
            json!(counts.last())
        );
    }
    assert_ne!(counts[0], counts[1]);

    let find = "const cell = document.querySelectorAll('rect[data-tip]')[7]; cell.scrollIntoView({block: 'center'}); \
                const box = cell.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2]";
    let place = browser.value(find);
    browser.call("Input.dispatchMouseEvent", json!({"type": "mouseMoved", "x": place[0], "y": place[1]}));
    let expected = format!("level 3; layer 2: {:.3}", result["grids"][0]["accuracy"][1][2].as_f64().unwrap());
    assert_eq!(
        browser.value("const shown = document.getElementById('tip'); shown.hidden ? 'hidden' : shown.textContent"),
        expected
    );
    browser.assert_quiet();
}

#[test]
fn attention_can_be_browsed_by_prompt_head_and_token() {
    let desk = Desk::new();
    let result = desk.json("attention --model @qwen3 --prompt 'K = bear' --prompt 'T = <b>egg; print(T)' --out r");
    let Some(mut browser) = Browser::open(&desk, "r/report.html") else { return };
    let shown = browser.value(
        "const select = document.querySelector('select'); select.selectedIndex = 1; select.dispatchEvent(new Event('change')); \
         const shown = document.querySelector('.prompt:not([hidden])'); shown.querySelectorAll('button')[6].click(); \
         shown.querySelectorAll('.tokens span')[4].dispatchEvent(new Event('mouseenter')); shown.querySelector('output').value",
    );
    let weights = flat(&result["prompts"][1]["weights"][6][4]);
    let (key, weight) = weights.iter().enumerate().max_by(|a, b| a.1.total_cmp(b.1)).unwrap();
    let first = text(&shown).split(", ").next().unwrap();
    assert_says(first, &[&format!("Head 1.2 at position 4: {weight:.2} on"), &format!("({key})")]);
    assert_eq!(browser.value("document.querySelectorAll('b').length"), 0);
    browser.assert_quiet();
}

#[test]
fn a_units_top_contexts_are_shaded_by_their_activations() {
    let desk = Desk::new();
    desk.write("text.txt", "K = bear; print(K)\nT = <img src=x onerror=alert(1)> egg\nThe tide went out.");
    let result = desk.json("scan --model @qwen3 --text text.txt --neurons 1.3 --out r");
    let Some(mut browser) = Browser::open(&desk, "r/report.html") else { return };
    let unit = &result["units"][0];
    let excerpt = &unit["top"][0]["excerpt"];
    let tokens = "[...document.querySelector('.shaded .text').querySelectorAll('span')]";
    assert_eq!(browser.value(&format!("{tokens}.map(own => own.textContent)")), excerpt["tokens"]);

    // Each token's opacity is its activation's size over the largest in any of the unit's contexts.
    let largest = flat(&each(&each(&unit["top"], "excerpt"), "values")).into_iter().map(f32::abs).fold(0.0, f32::max);
    let expected: Vec<f32> =
        list(&excerpt["values"]).iter().map(|value| value.as_f64().unwrap_or(0.0).abs() as f32 / largest).collect();
    let opacity = "own => Number(getComputedStyle(own).backgroundColor.match(/[\\d.]+/g)[3] ?? 1)";
    assert_near(&flat(&browser.value(&format!("{tokens}.map({opacity})"))), &expected, 0.011);

    let index = unit["top"][0]["position"].as_u64().unwrap() - excerpt["start"].as_u64().unwrap();
    let place = browser.value(&format!(
        "const own = {tokens}[{index}]; own.scrollIntoView({{block: 'center'}}); \
         const box = own.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2]"
    ));
    browser.call("Input.dispatchMouseEvent", json!({"type": "mouseMoved", "x": place[0], "y": place[1]}));
    assert_eq!(
        browser.value("document.getElementById('tip').textContent"),
        format!("{:.3}", unit["top"][0]["activation"].as_f64().unwrap())
    );
    assert_eq!(
        browser.value(
            "document.querySelector('.bars').offsetHeight > 0 && document.querySelectorAll('.bars i').length > 5"
        ),
        true
    );
    assert_eq!(browser.value("document.querySelectorAll('.shaded img').length"), 0);
    browser.assert_quiet();
}

#[test]
fn markup_in_a_prompt_or_a_name_shows_as_text() {
    let (desk, markup) = (Desk::new(), "</script><img src=x onerror=alert(1)>");
    desk.copy("qwen3", "<b>m");
    desk.write(
        "format.toml",
        format!("root = '{{name}} {markup} {{value}};'\npointer = '{{name}} = {{value}};'\nquery = '{{name}}?'"),
    );
    desk.run(&format!("lens --model <b>m --prompt '{markup}' --out all/lens"));
    desk.run(&format!("patch --model <b>m --clean 'K{markup}' --corrupt 'T{markup}' --answer <i> --foil egg --site head --out all/patch"));
    desk.run("relay --model <b>m --format format.toml --depth 2 --n 12 --out all/relay");
    desk.run("report all --out r");
    let Some(mut browser) = Browser::open(&desk, "r/report.html") else { return };
    assert_eq!(
        browser.value("[document.querySelectorAll('img, b, i').length, document.scripts.length]"),
        json!([0, 1])
    );
    assert_eq!(
        browser
            .value(&format!("[...document.querySelectorAll('section')].map(s => s.textContent.includes('{markup}'))")),
        json!([false, true, true, true])
    );
    browser.assert_quiet();
}
