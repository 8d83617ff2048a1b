//! Help, listings and limits.

use crate::common::*;

#[test]
fn every_help_has_an_example_whose_flags_exist() {
    let desk = Desk::new();
    let help = desk.run("--help");
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands: Vec<&str> = commands
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name))
        .collect();
    assert!(commands.len() >= 17);
    for command in commands {
        let help = desk.run(&format!("{command} --help"));
        let (flags, example) = help.split_once("Example:\n").unwrap_or_else(|| panic!("{command} has no example"));
        assert!(example.trim_start().starts_with(&format!("chainprobe {command}")));
        assert!(
            example.split_whitespace().filter(|word| word.starts_with("--")).all(|flag| flags.contains(flag)),
            "{command}"
        );
        assert!(desk.run("completions bash").contains(command));
    }
}

#[test]
fn models_lists_the_aliases_and_what_is_cached() {
    let desk = Desk::new();
    desk.cache("gpt2", "openai-community/gpt2");
    let models = desk.json("models");
    let cached: Vec<&str> =
        list(&models).iter().filter(|model| model["cached"] == true).map(|model| text(&model["alias"])).collect();
    assert_eq!((list(&models).len(), cached), (40, vec!["gpt2"]));
    assert_eq!(desk.json("lens --model GPT2 --prompt K")["run"]["model"]["id"], "openai-community/gpt2");
}

#[test]
fn the_published_curve_is_shown_only_at_the_papers_settings() {
    let desk = Desk::new();
    desk.cache("qwen3", "Qwen/Qwen3-8B-Base");
    assert!(desk.run("reach --model qwen3-8b --n 2 --out r").contains("The published reach is 3.12."));
    assert!(desk.read_text("r/reach.svg").contains("published"));
    assert!(desk.json("reach --model qwen3-8b --n 2 --chains 2")["published"].is_null());
}

#[test]
fn what_is_past_a_limit_is_refused() {
    let desk = Desk::new();
    std::fs::File::create(desk.path("huge.csv")).unwrap().set_len(300_000_000).unwrap();
    desk.write("long.csv", format!("prompt,answer\n{},b\n", "a ".repeat(5_000_000)));
    let cases = [
        ("reach --n 100001", "100000"),
        ("reach --n 100000 --depths 1,2", "limit of 100000 programs"),
        ("reach --depths 1-99999999999", "at most 100000"),
        ("reach --depths 18446744073709551614", "names"),
        ("reach --depths 0", "at least 1"),
        ("reach --n 0", "--n"),
        ("reach --threads 0", "--threads"),
        ("reach --memory 1MB", "--memory"),
        ("reach --programs huge.csv", "256 MB"),
        ("reach --programs long.csv", "context"),
        ("lens --prompt ''", "no tokens"),
        ("relay --depth 20 --n 5000 --memory 100MB", "--memory"),
        ("record --depths 20 --n 1 --site pattern --memory 1MB", "--memory"),
        ("record --prompt K --positions 5", "--positions 5"),
        ("record --prompt K --layers 5", "layer 5"),
        ("train --layer 5", "layer 5"),
        ("train --rank 41", "rank"),
        ("train --lr nan", "--lr"),
        ("train --kl -1", "--kl"),
        ("train --max-depth 1000", "--max-depth"),
        ("sweep --seeds 0-5000", "limit"),
        ("sweep --depths 1", "--depths"),
        ("record --prompt K --site resid.1 --layers 3", "--layers"),
        ("ablate --controls 7", "--heads"),
        ("cutoff --depth 1", "--depth"),
        ("ablate --scan 0", "--scan"),
    ];
    for (line, message) in cases {
        desk.refuses(&format!("{line} --model @qwen3"), &[message]);
    }
    assert_eq!(desk.names(""), ["huge.csv", "long.csv"]);
}
