"""`anyzero tune`: find a job's fastest config by short runs of its own command. It is private.

| In the tuner's process | Job |
|---|---|
| `tuner` | Runs the trials that the search asks for, and writes the result |
| `search` | Which candidates are ruled out, and which to try next |
| `estimates` | Each candidate's time and memory: the plan's, corrected by the trials so far |
| `noise` | How much of the difference between two trials is chance |
| `command` | The user's command line, changed to run a candidate |
| `trial` | Runs one command, and sees to it that its processes end |
| `checks` | Whether a trial ran with the settings that it was given |
| `report` | The table, and what is short if nothing fits |

| In a trial's ranks | Job |
|---|---|
| `site/sitecustomize` | Imports anyzero, and so begins the trial, before the script runs |
| `rank` | Changes the config, times the steps, and ends the process |
| `survey` | What the plan says of the script's real model |
| `limits` | The choices that would change what the job learns, and so must stay |
| `clients` | Reaches Accelerate's and the Trainer's settings, which they read before `initialize` |
| `file_guard` | Keeps the script from changing the job's files |

Both sides use `candidates`, `messages` and `leftovers`, which lists what a trial has created.
"""
