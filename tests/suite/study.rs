//! Studies: every recipe scaled down, matrices, failures, resumption, and what is handed to Slurm.

use serde_json::{Value, json};

use crate::common::*;

const TRAINING: &str = "--set steps=2 --set batch=2 --set max_depth=2 --set text_tokens=8 --set text_batch=1";
const MATRIX: &str = r#"
[defaults]
n = 2

[matrix]
seed = [0, 1]

[[step]]
command = "train"
matrix = { layer = [1, 2] }
steps = 2
max_depth = 2
kl = 0
no_eval = true

[[step]]
command = "reach"
adapter = { from = "train" }
depths = [1, 2]
"#;

fn names(study: &Value) -> Vec<&str> {
    list(&study["tasks"]).iter().map(|task| text(&task["name"])).collect()
}

#[test]
fn every_recipe_runs_on_a_small_checkpoint() {
    let recipes = [
        ("quick", format!("{TRAINING} --set n=12 --set scan=2")),
        ("new-model", "--set n=2 --set relay.n=12".into()),
        ("placement", format!("{TRAINING} --set n=2")),
        ("ioi", "--set stream.clean=K= --set stream.corrupt=T= --set heads.pairs=pairs.csv".into()),
        ("circuit", "--pairs pairs.csv".into()),
        ("causal-tracing", "--set n=2 --set draws=1".into()),
        ("direction", "--pairs labelled.csv --set steps=2 --set remove.layer=2 --set steer.layer=2".into()),
        ("paper-panel", "--set n=2".into()),
        (
            "paper-adapter",
            format!(
                "{TRAINING} --set n=12 --set layer=1 --set cut-middle.layers=1:3 --set cut-late.layers=3 --set heads.heads=1.0"
            ),
        ),
        ("paper-placement", format!("{TRAINING} --set n=2 --set layers=1")),
        ("kinds", format!("{TRAINING} --set n=2 --set layer=1")),
        ("facts", format!("{TRAINING} --set n=1 --set layer=1 --set roots=names.txt")),
        ("loops", format!("{TRAINING} --set n=2 --set train.loop=1:3")),
        ("paper-kinds", format!("{TRAINING} --set n=2 --set layer=1")),
        ("paper-facts", format!("{TRAINING} --set n=1 --set layer=1 --set roots=names.txt")),
        ("paper-musique", format!("{TRAINING} --set layer=1 --set programs=train.jsonl --set test=test.jsonl")),
        (
            "paper-loops",
            format!("{TRAINING} --set n=2 --set depths=1,2 --set train.loop=1:3 --set without-loops.layer=1"),
        ),
        ("paper-ouro", format!("{TRAINING} --set n=1 --set depths=1,2 --set layer=1")),
    ];
    assert_eq!(
        recipes.len() + crate::lab_studies::RECIPES.len(),
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/probes")).unwrap().count()
    );
    for (recipe, flags) in recipes {
        let desk = crate::questions::with_names();
        let labelled = "KTMBCDEF".chars().map(|name| {
            format!("{name} = bear;,{name} = egg;,bear,egg,a,{name}\n{name} = egg;,{name} = bear;,egg,bear,b,{name}\n")
        });
        desk.write("labelled.csv", format!("prompt,corrupt,answer,foil,label,group\n{}", labelled.collect::<String>()));
        desk.write("pairs.csv", "clean,corrupt,answer,foil\nK =,T =,bear,egg\n");
        desk.write("train.jsonl", crate::questions::musique(3).replace("Who", "What"));
        desk.write("test.jsonl", crate::questions::musique(3));
        desk.cache(if recipe == "paper-ouro" { "ouro" } else { "llama" }, "Qwen/Qwen3-8B-Base");
        let study = desk.json(&format!("study {recipe} --model qwen3-8b --out s {flags}"));
        let page = desk.read_text("s/report.html");
        assert_eq!(page.matches("<section").count(), names(&study).len() + 1, "{recipe}");
        for task in list(&study["tasks"]) {
            assert_eq!(desk.result(&format!("s/{}", text(&task["name"])))["kind"], task["kind"]);
        }
    }
}

#[test]
fn a_published_figure_stands_beside_the_task_that_has_its_settings() {
    let desk = Desk::new();
    let published = "published = [{ when = { loops = 2 }, figure = 'n', field = 'depths/0/n', value = 1 }]";
    desk.write("r.toml", format!("[[step]]\ncommand = 'reach'\nn = 2\nmatrix = {{ loops = [1, 2] }}\n{published}"));
    assert_eq!(each(&desk.json("study r.toml --model @ouro --out s")["published"], "measured"), json!([2.0]));
    assert_says(&desk.read_text("s/loops.svg"), &["Reach against the number of loops"]);
}

#[test]
fn settings_for_every_step_leave_an_ablation_of_programs_as_it_is() {
    let desk = Desk::new();
    desk.write("pairs.csv", "clean,corrupt,answer,foil\nK =,T =,bear,egg\n");
    let steps =
        "[[step]]\ncommand = 'reach'\n[[step]]\ncommand = 'logits'\n[[step]]\ncommand = 'ablate'\nheads = '1.1'";
    desk.write("r.toml", format!("[defaults]\nn = 2\npairs = 'pairs.csv'\n{steps}"));
    desk.run("study r.toml --model @qwen3 --set metric=exact --out s");
    assert_eq!(desk.result("s/reach")["metric"], "exact");
    assert_eq!(list(&desk.result("s/ablate")["conditions"][0]["items"]).len(), 6);
}

#[test]
fn published_figures_stand_beside_the_measured_ones() {
    let desk = Desk::new();
    desk.cache("qwen3", "Qwen/Qwen3-8B-Base");
    let flags = format!(
        "{TRAINING} --set n=12 --set layer=1 --set cut-middle.layers=1:3 --set cut-late.layers=3 --set heads.heads=1.0 --set train.depths=24"
    );
    let study = desk.json(&format!("study paper-adapter --out s {flags}"));
    // The fixture has no layers 17 to 23, and every other figure is found.
    assert!(
        list(&study["published"])
            .iter()
            .all(|row| row["measured"].is_null() == text(&row["figure"]).starts_with("front"))
    );
    let row = list(&study["published"]).iter().find(|row| row["task"] == "cut-middle").unwrap();
    assert_eq!(
        (&row["published"], &row["measured"]),
        (&json!(0.53), &desk.result("s/cut-middle")["conditions"][1]["depths"][0]["choice"])
    );
    assert!(desk.read_text("s/report.html").contains("with settings changed"));
}

#[test]
fn a_matrix_expands_and_each_task_takes_from_its_own_parent() {
    let desk = Desk::new();
    desk.write("r.toml", MATRIX);
    let plan = desk.json("study r.toml --model @qwen3 --model @gpt2 --dry-run");
    assert!(
        names(&plan).len() == 16
            && list(&plan["tasks"]).iter().all(|task| task["seconds"].is_number() && task["memory_bytes"].is_number())
    );
    assert_eq!(desk.names(""), ["r.toml"]);
    let study = desk.json("study r.toml --model @qwen3 --out s");
    assert_eq!(names(&study)[..2], ["train-layer-1-seed-0", "train-layer-1-seed-1"]);
    let reach = desk.result("s/reach-layer-2-seed-1");
    assert_eq!(
        (&reach["run"]["seed"], text(&reach["run"]["adapter"]["path"])),
        (&json!(1), "s/train-layer-2-seed-1/adapter.safetensors")
    );
    assert_eq!(desk.expect(0, "study r.toml --model @qwen3 --out s").1.matches("Already done").count(), 8);
    desk.run("study r.toml --model @qwen3 --out s --device cpu --memory 1GB");
    desk.refuses("study r.toml --model @qwen3 --out s --set n=3", &["other settings"]);
}

#[test]
fn a_failed_task_loses_only_those_that_need_it() {
    let desk = Desk::new();
    desk.write("r.toml", MATRIX.replace("[1, 2] }", "[9, 2] }"));
    let (_, errors) = desk.expect(2, "study r.toml --model @qwen3 --seed 0 --out s");
    assert!(errors.contains("2 of 4 tasks failed") && errors.contains("layer 9 is out of range"), "{errors}");
    let errors: Vec<bool> = list(&desk.result("s")["tasks"]).iter().map(|task| task["error"].is_string()).collect();
    assert_eq!(errors, [true, false, true, false]);
    assert!(desk.read_text("s/report.html").contains("it needs train-layer-9"));
}

#[test]
fn a_recipe_is_checked_whole_with_the_line_of_each_error() {
    let cases = [
        ("depths = [1, 2]", "dephts = 2", "line 19: \"reach\" has no setting `dephts`; did you mean `depths`?"),
        ("depths = [1, 2]", "depths = \"6-1\"", "line 19: invalid value '6-1'"),
        ("depths = [1, 2]", "programs = \"absent.csv\"", "line 19: the file absent.csv"),
        ("depths = [1, 2]", "model = \"gtp2\"", "line 19: unknown model"),
        ("depths = [1, 2]", "depths = [1, 2", "line 19"),
        ("\"train\" }", "\"trian\" }", "line 18: no earlier step"),
        ("\"reach\"", "\"raech\"", "line 17"),
        ("kl = 0", "kl = nan", "line 13"),
        ("kl = 0", "lr = inf", "line 13"),
        ("[0, 1]", "[0, nan]", "line 6"),
        ("n = 2", "m = 2", "line 3"),
        ("[0, 1]", "0", "line 6"),
    ];
    for (from, to, message) in cases {
        let desk = Desk::new();
        desk.write("r.toml", MATRIX.replace(from, to));
        desk.refuses("study r.toml", &[&format!("r.toml: {message}")]);
        assert_eq!(desk.names(""), ["r.toml"]);
    }
}

#[test]
fn a_study_killed_in_training_ends_as_an_unbroken_one() {
    let desk = Desk::new();
    let study = "study quick --model @llama --set n=12 --set scan=2 --set steps=600 --set batch=4 --set text_tokens=8";
    let whole = desk.json(&format!("{study} --out whole"));
    let mut child = desk.spawn(&format!("{study} --out broken"));
    wait_until("training has saved its state", || desk.has_progress("broken/train"));
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(desk.expect(0, &format!("{study} --out broken")).1.contains("Resuming after step"));
    for name in names(&whole) {
        assert_eq!(
            figures(desk.result(&format!("broken/{name}"))),
            figures(desk.result(&format!("whole/{name}"))),
            "{name}"
        );
    }
}

/// `tests/slurm.sh` does this on a real Slurm. Here `sbatch` is a script that runs each array at once, and twice.
#[cfg(unix)]
#[test]
fn slurm_jobs_give_a_local_runs_results_whatever_the_names_hold() {
    let sbatch = r#"#!/bin/sh
        echo "$*" >> submitted
        for word; do case $word in --array=*) last=${word#*-*-*-};; esac; script=$word; done
        for task in $(seq 0 "$last") $(seq 0 "$last"); do SLURM_ARRAY_TASK_ID=$task sh "$script" >&2 || exit 1; done
        wc -l < submitted"#;
    let (mut desk, out) = (Desk::new(), "a $(touch x) \"b\" %j");
    desk.install("sbatch", sbatch);
    desk.write("r.toml", MATRIX);
    let local = desk.json("study r.toml --model @qwen3 --out local");
    desk.run(&format!(
        "study r.toml --model @qwen3 --out '{out}' --slurm --partition big --gpus 1 --time 5 --device cpu"
    ));
    let submitted = desk.read_text("submitted");
    let jobs: Vec<&str> = submitted.lines().collect();
    jobs.iter().for_each(|job| assert_says(job, &["--partition=big", "--time=5", "%%j/slurm"]));
    assert_eq!(jobs.iter().map(|job| job.contains("--gpus=1")).collect::<Vec<_>>(), [true, true, false]);
    assert!(
        jobs[1].contains("--array=0-3") && jobs[1].contains("afterany:1 ") && jobs[2].contains("afterany:2:1 "),
        "{submitted}"
    );
    assert_eq!(desk.result(out)["tasks"], local["tasks"]);
    for name in names(&local) {
        assert_eq!(figures(desk.result(&format!("{out}/{name}"))), figures(desk.result(&format!("local/{name}"))));
    }
    assert!(!desk.path("x").exists());
}

#[test]
fn only_for_and_published_name_models_as_the_recipe_does_and_say_when_they_find_nothing() {
    let desk = Desk::new();
    desk.copy("qwen3", "recipes/own");
    let step = |name: &str, rest: &str| format!("[[step]]\nname = '{name}'\ncommand = 'reach'\n{rest}\n");
    let figures = "published = [{ model = 'own', figure = 'a', field = 'chance', value = 1 }, \
                   { figure = 'b', field = 'chanse', value = 1 }]";
    let steps = [step("kept", &format!("only_for = 'own'\n{figures}")), step("other", "only_for = 'gtp2'")].concat();
    desk.write("recipes/r.toml", format!("[defaults]\nmodel = 'own'\nn = 1\ndepths = 1\n{steps}"));
    let (_, notes) = desk.expect(0, "study recipes/r.toml --out s");
    assert_says(&notes, &["`other` is left out: it is only for gtp2", "no number at `chanse`"]);
    assert_eq!(each(&desk.result("s")["tasks"], "name"), json!(["kept"]));
    assert_near(&flat(&each(&desk.result("s")["published"], "measured")), &[1.0 / 3.0], 1e-6);
}

#[test]
fn false_leaves_a_checkpoint_out() {
    let desk = Desk::new();
    desk.write("r.toml", "[[step]]\ncommand = 'lab train'\ntask = 'set'\nmatrix.from = [false, 'parent']\n");
    assert_eq!(list(&desk.json("study r.toml --dry-run")["tasks"]).len(), 2);
}

#[test]
fn a_matrix_gets_one_table_and_a_curve_along_numbers_and_revisions() {
    let desk = Desk::new();
    for (family, folder) in [("llama", "run/checkpoint-10"), ("qwen3", "run/checkpoint-2000")] {
        desk.copy(family, folder);
    }
    desk.write(
        "r.toml",
        "[matrix]\nmodel = ['run/checkpoint-2000', 'run/checkpoint-10']\n\
         [[step]]\ncommand = 'cutoff'\nn = 2\nkeep = 'all'\nmatrix = { chains = [2, 3, 900], format = ['python'] }\n\
         [[step]]\ncommand = 'lens'\nmodel = 'run/checkpoint-10'\nmatrix = { prompt = ['K =', 'T ='] }\n",
    );
    desk.expect(2, "study r.toml --out s");
    let rows = |column: &str| desk.column("s/matrix.csv", column);
    let study = desk.result("s");
    let cells: Vec<_> = list(&study["matrix"]).iter().filter(|task| task["step"] == "cutoff").collect();
    let (done, failed): (Vec<&serde_json::Value>, Vec<_>) = cells.iter().partition(|task| !task["headlines"].is_null());
    assert_eq!((done.len(), failed.len()), (4, 2));
    for (row, task) in done.iter().enumerate() {
        let own = &desk.result(&format!("s/{}", text(&task["task"])))["cutoff"];
        assert_eq!(rows("value")[row].parse::<f64>().ok(), own["value"].as_f64());
        assert_eq!(
            [&rows("chains")[row], &rows("model")[row]],
            [&task["axes"]["chains"].to_string(), text(&task["axes"]["model"])]
        );
        assert_says(&rows("remark")[row], &["only a guess"]);
    }
    assert_eq!(rows("remark")[4..6], ["the task failed"; 2]);

    // A prompt is no number, so the lens has rows and no curve.
    assert!(rows("step").contains(&"lens".to_owned()));
    let curves: Vec<String> =
        desk.names("s").into_iter().filter(|name| name.starts_with("matrix-") && name.ends_with(".svg")).collect();
    assert_eq!(curves, ["matrix-cutoff-chains-1.svg", "matrix-cutoff-model-1.svg"]);
    assert_says(
        &desk.read_text("s/matrix-cutoff-model-1.svg"),
        &["training step", "chains 2", "chains 3", "no point here"],
    );
    desk.run("report s --out again");
    assert_eq!(desk.read("again/matrix.csv"), desk.read("s/matrix.csv"));
}

/// Runs a recipe on the small model, and gives the rows of its matrix as `[figure, value, low, remark]`.
fn matrix_of(desk: &Desk, recipe: &str) -> Vec<[String; 4]> {
    desk.write("r.toml", recipe);
    desk.run("study r.toml --model @qwen3 --out s");
    let columns = ["figure", "value", "low", "remark"].map(|name| desk.column("s/matrix.csv", name));
    (0..columns[0].len()).map(|row| columns.each_ref().map(|column| column[row].clone())).collect()
}

#[test]
fn exact_and_gradient_patching_are_two_results() {
    let desk = Desk::new();
    let patch = "patch --model @qwen3 --clean 'K = bear; K' --corrupt 'K = egg; K' --answer bear --foil egg --check 0";
    for method in ["gradient", "exact"] {
        let line =
            if method == "exact" { patch.replace("--check 0", "") } else { format!("{patch} --method gradient") };
        assert_eq!(desk.json(&line)["method"], method);
    }

    let step =
        "[[step]]\ncommand = 'patch'\nclean = 'K = bear; K'\ncorrupt = 'K = egg; K'\nanswer = 'bear'\nfoil = 'egg'\n";
    let rows = matrix_of(&desk, &format!("{step}site = 'mlp,resid'\nmatrix = {{ method = ['exact', 'gradient'] }}"));
    let of_mlp: Vec<_> = rows.iter().filter(|row| row[0] == "largest mlp effect").collect();
    assert_eq!((of_mlp[0][3].contains("estimates"), of_mlp[1][3].contains("estimates")), (false, true));
    let task = desk.result(&format!("s/{}", text(&desk.result("s")["tasks"][0]["name"])));
    let at_last = |layer: &serde_json::Value| list(layer).last().unwrap().as_f64().unwrap().abs();
    let arrives = list(&task["others"][0]["pooled"]).iter().position(|layer| at_last(layer) >= 0.5).unwrap();
    let reported = rows.iter().find(|row| row[0] == "layer of reaching the last token").unwrap();
    assert_eq!(reported[1].parse(), Ok(arrives as f64));

    // Earlier releases gave both the same digest. Neither a run nor a report may take one for the other.
    let study = desk.result("s");
    let [exact, gradient] = [0, 1].map(|task| &study["tasks"][task]);
    for file in ["s/result.json".to_owned(), format!("s/{}/result.json", text(&gradient["name"]))] {
        desk.write(&file, desk.read_text(&file).replace(text(&gradient["digest"]), text(&exact["digest"])));
    }
    desk.run("report s --out again");
    assert_eq!(desk.read("again/matrix.csv"), desk.read("s/matrix.csv"));
    let exactly = format!("{} --site mlp,resid --out s/{}", patch.replace("--check 0", ""), text(&gradient["name"]));
    assert_says(&desk.expect(2, &exactly).1, &["other settings"]);
}

#[test]
fn a_headline_keeps_its_pages_caveats_and_only_numbers_get_curves() {
    let desk = Desk::new();
    let rows = matrix_of(
        &desk,
        "[[step]]\ncommand = 'relay'\nn = 16\ndepth = 3\nmatrix = { order = ['level', 'chain'] }\n\
         [[step]]\nname = 'scan'\ncommand = 'ablate'\nn = 2\ndepths = 2\nscan = 2\nedges = 'parent,query'\nmatrix = { seed = [0, 1] }\n\
         [[step]]\ncommand = 'ablate'\nn = 2\ndepths = 2\ncontrols = 0\nmatrix = { heads = ['1.1', '2.1'] }\n\
         [[step]]\ncommand = 'reach'\nn = 12\nmatrix = { depths = [1, 2] }\n",
    );
    let named = |start: &str| rows.iter().filter(|row| row[0].starts_with(start)).collect::<Vec<_>>();
    assert_eq!(
        named("deepest front").iter().map(|row| row[3].contains("gives away")).collect::<Vec<_>>(),
        [false, true]
    );
    for edges in ["parent", "query"] {
        let scans = named(&format!("change in margin from cutting {edges}"));
        assert_eq!(scans.len(), 2);
        for [_, _, low, remark] in scans {
            assert_says(remark, &[&format!("{edges} in"), "the worst of the scan", "too few"]);
            assert_eq!(low, "");
        }
    }
    assert_says(&named("reach by")[1][3], &["an upper bound"]);
    assert_says(&desk.read_text("s/matrix-reach-depths-1.svg"), &["only a bound"]);
    assert!(desk.names("s").iter().all(|name| !name.starts_with("matrix-ablate")));
}
