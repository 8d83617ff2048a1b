//! The user's own options for `sbatch`, and how they merge with those that each job of a study needs.

/// Each short option that matters here, with its long name.
const SHORT: [(&str, &str); 4] = [("-a", "array"), ("-c", "cpus-per-task"), ("-d", "dependency"), ("-G", "gpus")];

/// One `sbatch` option from the user, in any of its spellings.
#[derive(Clone)]
struct Given {
    /// The option's long name. Empty for a short option that is only passed through.
    name: String,
    value: String,
    /// The arguments that pass this option to `sbatch`.
    words: Vec<String>,
}

pub(super) struct Options(Vec<Given>);

/// What one Slurm job of a study needs, besides the user's options.
pub(super) struct Request<'a> {
    pub tasks: usize,
    /// The ids of the jobs that this job waits for.
    pub after: &'a [&'a str],
    /// Whether this job only writes the report, which needs no GPU and one CPU.
    pub is_report: bool,
    pub cpus: usize,
}

impl Given {
    fn long(name: &str, value: &str) -> Self {
        Self { name: name.into(), value: value.into(), words: vec![format!("--{name}={value}")] }
    }

    fn parse(word: &str) -> Self {
        let short = SHORT.iter().find_map(|(short, long)| Some((*long, word.strip_prefix(short)?.trim_start())));
        let long = word.strip_prefix("--").map(|rest| rest.split_once(['=', ' ']).unwrap_or((rest, "")));
        match short.or(long).unwrap_or_default() {
            (name, "") => Self { name: name.into(), value: String::new(), words: vec![word.into()] },
            (name, value) => Self::long(name, value),
        }
    }

    /// The GPU requests in this option, as they are written.
    fn gpus(&self) -> Vec<&str> {
        match self.name.as_str() {
            "gres" | "tres-per-task" => self.value.split(',').filter(|resource| is_gpu(resource)).collect(),
            name if name == "gpus" || name.starts_with("gpus-per-") => vec![&self.value],
            _ => Vec::new(),
        }
    }

    /// This option without its GPU requests. `None` if nothing else is left.
    fn without_gpus(&self) -> Option<Self> {
        if ["gres", "tres-per-task"].contains(&self.name.as_str()) {
            let others: Vec<&str> = self.value.split(',').filter(|resource| !is_gpu(resource)).collect();
            return (!others.is_empty()).then(|| Self::long(&self.name, &others.join(",")));
        }
        (!self.name.contains("gpu") && self.name != "gres-flags").then(|| self.clone())
    }
}

/// Whether a resource is a GPU, as `gpu:h100:1` and `gres/gpu=1` are.
fn is_gpu(resource: &str) -> bool {
    resource.trim().trim_start_matches("gres/").split([':', '=']).next() == Some("gpu")
}

impl Options {
    /// Parses `sbatch` arguments. One that does not start with `-` is the value of the option before it.
    pub fn parse<'a>(words: impl IntoIterator<Item = &'a String>) -> Self {
        let mut all: Vec<Given> = Vec::new();
        for word in words {
            match all.last_mut().filter(|last| last.value.is_empty() && !word.starts_with('-')) {
                Some(last) => {
                    last.value.clone_from(word);
                    last.words.push(word.clone());
                }
                None => all.push(Given::parse(word)),
            }
        }
        Self(all)
    }

    pub fn books_gpus(&self) -> bool {
        self.0.iter().flat_map(Given::gpus).any(|count| count.rsplit([':', '=']).next() != Some("0"))
    }

    /// The value of an option. If it is repeated, the last one counts, as in `sbatch`.
    fn value(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|given| given.name == name).map(|given| given.value.as_str())
    }

    /// The `sbatch` arguments of one job: the user's options, merged with what the job needs.
    pub fn merged(&self, Request { tasks, after, is_report, cpus }: Request) -> Vec<String> {
        // The study sets the array's indices. Of the user's `--array`, only the limit on running tasks (`%4`) is kept.
        let limit = self.value("array").and_then(|array| array.split_once('%')).map(|(_, limit)| format!("%{limit}"));
        let mut words = vec![format!("--array=0-{}{}", tasks - 1, limit.unwrap_or_default())];

        // Slurm cannot mix "any of" (`?`) with "all of". A later job waits for the user's `?` through our first jobs.
        let theirs = self.value("dependency").filter(|own| after.is_empty() || !own.contains('?'));
        let ours = (!after.is_empty()).then(|| format!("afterany:{}", after.join(":")));
        let dependencies: Vec<&str> = ours.as_deref().into_iter().chain(theirs).collect();
        words.extend((!dependencies.is_empty()).then(|| format!("--dependency={}", dependencies.join(","))));

        let has_own_cpus = ["cpus-per-task", "cpus-per-gpu"].iter().any(|name| self.value(name).is_some());
        words.extend((!is_report && !has_own_cpus).then(|| format!("--cpus-per-task={cpus}")));
        let others = self.0.iter().filter(|given| !["array", "dependency"].contains(&given.name.as_str()));
        let others = others.filter_map(|given| if is_report { given.without_gpus() } else { Some(given.clone()) });
        words.into_iter().chain(others.flat_map(|given| given.words)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(line: &str) -> Options {
        Options::parse(&line.split(' ').map(String::from).collect::<Vec<_>>())
    }

    fn merged(line: &str, after: &[&str], is_report: bool) -> String {
        options(line).merged(Request { tasks: 3, after, is_report, cpus: 4 }).join(" ")
    }

    #[test]
    fn gpus_are_seen_in_every_spelling() {
        let booking = [
            "--gres=tmp:10G,gpu:1",
            "--gres gpu",
            "-G1",
            "-G 2",
            "--gpus-per-node=a100:1",
            "--tres-per-task=gres/gpu=1",
        ];
        assert!(booking.iter().all(|line| options(line).books_gpus()));
        assert!(
            !["--gres=tmp:10G", "--gres=gpu:0", "--gpus=0", "--gres=gpumem:1"]
                .iter()
                .any(|line| options(line).books_gpus())
        );
    }

    #[test]
    fn the_users_array_and_dependency_merge_with_ours() {
        let given = "-d afterok:7 --array=0-99%2 -c8 -p gpu";
        assert_eq!(merged(given, &[], false), "--array=0-2%2 --dependency=afterok:7 --cpus-per-task=8 -p gpu");
        assert!(merged(given, &["1", "2"], false).contains("--dependency=afterany:1:2,afterok:7 "));
        assert!(merged("--dependency=afterok:7?afterok:8", &["1"], false).contains("--dependency=afterany:1 "));
    }

    #[test]
    fn the_report_books_no_gpu() {
        let given = "--gres=tmp:10G,gpu:1 --gpus=1 --mem-per-gpu=8G --mem=9G";
        assert_eq!(merged(given, &[], true), "--array=0-2 --gres=tmp:10G --mem=9G");
        assert_eq!(merged(given, &[], false), format!("--array=0-2 --cpus-per-task=4 {given}"));
    }
}
