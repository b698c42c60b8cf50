# Written by `make schema` from the config.py of each study.
$defs:
  CampaignEntry:
    additionalProperties: false
    properties:
      role:
        description: A training campaign may feed a fit. A held-out one starts only behind a seal.
        enum: [training, held-out]
        type: string
      protocol: {additionalProperties: true, description: 'What to measure, and where. docs/probe.md lists the keys.', type: object}
      measurement: {default: null, description: 'A file written by `cachecliff probe`, taken in place of a live job.', type: string}
      reported: {default: null, description: 'A CSV of a publication''s half-survival points, in place of a live job.', type: string}
      seal_only: {default: false, description: 'Seal the prediction and stop, to measure later or elsewhere.', type: boolean}
      job: {$ref: '#/$defs/JobSettings', default: null}
    required: [role, protocol]
    title: CampaignEntry
    type: object
  Cluster:
    additionalProperties: false
    description: Where every job goes under `--profile slurm`. Put quotes round a name that is all digits.
    properties:
      partition: {default: null, description: 'A partition, or several joined by commas.', type: string}
      account: {default: null, description: A Slurm account., type: string}
      qos: {default: null, description: A Slurm quality of service., type: string}
    title: Cluster
    type: object
  DeviceEntry:
    additionalProperties: false
    description: A GPU for which each experiment is sealed, as a test with the id DEVICE-EXPERIMENT.
    properties:
      model: {description: 'Its name, as `nvidia-smi --query-gpu=name --format=csv` prints it.', type: string}
      l2_bytes: {description: The size of its L2., minimum: 1, type: integer}
      experiments:
        additionalProperties: {additionalProperties: true, type: object}
        default:
          survival: {}
          pollution: {}
          set-conflict: {}
          byte-true: {}
        description: Each experiment, with the keys in which its protocol is not the default one.
        type: object
      steps_of: {default: null, description: 'For the step-time experiment, this GPU''s name in the `step_times` file.', type: string}
      measure:
        default: []
        description: 'Run what is sealed for it, here or on Slurm: `true`, or a list of experiments.'
        items: {type: string}
        type: array
      job: {$ref: '#/$defs/JobSettings', default: null}
    required: [model, l2_bytes]
    title: DeviceEntry
    type: object
  HeadroomConfig:
    additionalProperties: false
    properties:
      gpu_tokens: {default: 65536, description: The GPU cache in tokens. The publication's claims use its own., minimum: 1,
        type: integer}
      traces:
        additionalProperties: {$ref: '#/$defs/TraceEntry'}
        description: The request logs, by id. Each is one job.
        minProperties: 1
        type: object
    required: [traces]
    title: HeadroomConfig
    type: object
  JobSettings:
    additionalProperties: false
    description: Where a campaign's job runs, over `cluster`. None of it is sealed. docs/cluster.md explains each key.
    properties:
      partition: {default: null, description: 'A partition, or several joined by commas.', type: string}
      account: {default: null, description: A Slurm account., type: string}
      qos: {default: null, description: A Slurm quality of service., type: string}
      gpu_type: {default: null, description: 'The TYPE in `gpu:TYPE:N`, from `sinfo -o %G`.', type: string}
      constraint: {default: null, description: As for `sbatch --constraint`., type: string}
      time_limit_min: {default: null, description: 'The job''s time limit in whole minutes, 30 unless set.', maximum: 1440,
        minimum: 1, type: integer}
      setup:
        default: null
        description: Shell lines run before the probe, or "#SBATCH " directives.
        items: {type: string}
        type: array
    title: JobSettings
    type: object
  PlanEntry:
    additionalProperties: false
    properties:
      title: {default: null, description: 'The name on the page. By default, the id.', type: string}
      source: {default: null, description: 'A pinned public trace, by its name in the list of sources.', type: string}
      logs:
        default: null
        description: Your own request logs, as files or folders.
        items: {type: string}
        minItems: 1
        type: array
      read: {$ref: '#/$defs/ReadKeys'}
      with: {additionalProperties: true, description: The keywords of `cachecliff.plan`. See docs/planning.md., type: object}
      assumed_prices: {default: false, description: 'Whether the prices are examples, not quotes. The report then says so.',
        type: boolean}
    required: [with]
    title: PlanEntry
    type: object
  ReadKeys:
    additionalProperties: false
    description: How to read a log. A trace takes these keys, and so does `read` in a scenario, a plan or a server test.
    properties:
      format: {default: null, description: 'mooncake, bailian, weka, lmcache, tokens, openai, wildchat, sharegpt, prompts,
          lengths or turns. By default it is recognised from the fields.', type: string}
      block_tokens: {default: null, description: 'Tokens in a block. For block ids it is inferred, and checked if given. Otherwise
          it is 16.', type: integer}
      tokenizer: {default: null, description: 'For text: the model''s hub name, or a local folder.', type: string}
      columns:
        additionalProperties: {type: string}
        default: null
        description: Name a column, such as time=arrived or input=usage.prompt. ROLE= ignores one. Roles include time, input,
          output, hashes, tokens, messages, model and conversation. Repeat as needed.
        type: object
      time_unit:
        default: null
        description: The unit of times that are numbers.
        enum: [days, s, ms, us, ns]
        type: string
      day_first: {default: null, description: How to read a date like 01/02/2024., type: boolean}
      cache_generated: {default: null, description: 'Keep replies in the cache too, where the log shows them.', type: boolean}
      ids:
        default: null
        description: 'Settles what a log leaves open. whole or turn: a row holds its whole prompt, or only the new turn. start:
          block ids cover only a prompt''s start. shared or separate: whether an id means the same in every file.'
        enum: [whole, turn, start, shared, separate]
        type: string
    title: ReadKeys
    type: object
  Receipts:
    additionalProperties: false
    properties:
      timestamp_url: {default: null, description: 'An RFC 3161 authority, which timestamps each seal before its held-out step.',
        type: string}
    title: Receipts
    type: object
  ResidencyConfig:
    additionalProperties: false
    properties:
      anchors: {description: 'The frozen training anchors, as CSV.', type: string}
      replay: {description: 'The test on the publication''s reported figures, which is not blind.', type: string}
      campaigns:
        additionalProperties: {$ref: '#/$defs/CampaignEntry'}
        type: object
      tests:
        additionalProperties: {$ref: '#/$defs/SealedTest'}
        type: object
      devices:
        additionalProperties: {$ref: '#/$defs/DeviceEntry'}
        default: {}
        description: The GPUs for which every experiment is sealed.
        type: object
      measured:
        default: []
        description: Folders written by `cachecliff probe --all`. Every result in them is imported.
        items: {type: string}
        type: array
      step_times: {default: resources/serving/step-time-predictions.json, description: The frozen predictions of the step-time
          experiment., type: string}
    required: [anchors, replay, campaigns, tests]
    title: ResidencyConfig
    type: object
  ScenarioEntry:
    additionalProperties: false
    properties:
      file: {default: null, description: A scenario file., type: string}
      with:
        additionalProperties: true
        default: {}
        description: Keys of a scenario, which replace those of the file.
        type: object
      source: {default: null, description: 'A pinned public trace, by its name in the list of sources.', type: string}
      logs:
        default: null
        description: Your own request logs, as files or folders.
        items: {type: string}
        minItems: 1
        type: array
      read: {$ref: '#/$defs/ReadKeys'}
    title: ScenarioEntry
    type: object
  SealedTest:
    additionalProperties: false
    properties:
      training:
        description: '`anchors`, and ids of training campaigns.'
        items: {type: string}
        minItems: 1
        type: array
      held_out: {description: The id of a held-out campaign., type: string}
      laws:
        default: [ratio, bytes, capacity, effective-capacity]
        description: The laws to seal. docs/residency.md describes them.
        items: {type: string}
        type: array
      band: {default: 0.1, description: 'A prediction''s half-width, as a share of the held-out cache.', exclusiveMinimum: 0,
        maximum: 0.5, type: number}
      estimator:
        default: own
        description: Score each law with the estimator that it is about, or all of them by sampled lines.
        enum: [own, sampled]
        type: string
      steps_of: {default: null, description: 'For the step-time experiment, this GPU''s name in the `step_times` file.', type: string}
    required: [training, held_out]
    title: SealedTest
    type: object
  ServerJob:
    additionalProperties: false
    properties:
      partition: {default: null, description: 'A partition, or several joined by commas.', type: string}
      account: {default: null, description: A Slurm account., type: string}
      qos: {default: null, description: A Slurm quality of service., type: string}
      gpu_type: {default: null, description: 'The TYPE in `gpu:TYPE:N`, from `sinfo -o %G`.', type: string}
      constraint: {default: null, description: As for `sbatch --constraint`., type: string}
      time_limit_min: {default: null, description: 'The job''s time limit in whole minutes, 30 unless set.', maximum: 1440,
        minimum: 1, type: integer}
      setup:
        default: null
        description: Shell lines run before the probe, or "#SBATCH " directives.
        items: {type: string}
        type: array
      gpus: {default: null, description: 'The job''s GPUs. By default those of `with` if it has `start` lines, else none.',
        minimum: 0, type: integer}
      cpus: {default: null, description: 'Its cores. By default 4, and 4 more for each GPU.', minimum: 1, type: integer}
      memory: {default: null, description: 'By default 8GB, and 32GB more for each GPU.', type: integer}
    title: ServerJob
    type: object
  ServerTest:
    additionalProperties: false
    description: docs/checking.md explains each key.
    properties:
      title: {default: null, description: 'The name on the page. By default, the id.', type: string}
      logs:
        description: Your request logs, as files or folders.
        items: {type: string}
        minItems: 1
        type: array
      read: {$ref: '#/$defs/ReadKeys'}
      with: {additionalProperties: true, description: 'The server, in the keywords of `cachecliff.simulate`.', type: object}
      training:
        additionalProperties: {additionalProperties: true, type: object}
        default: {}
        description: The loads that calibrate, each written as `held_out` is.
        type: object
      held_out: {additionalProperties: true, description: 'The load to predict, in the keywords of `cachecliff.convert`, such
          as `window` and `users`.', type: object}
      seal_only: {default: false, description: 'Seal the prediction and stop, to measure the held-out load later.', type: boolean}
      endpoint: {description: The server's address. There is no default., type: string}
      served_model: {default: null, description: 'The model''s name in requests. By default, the one that the server lists.',
        type: string}
      tokenizer: {default: null, description: 'The server''s tokenizer, as a hub name or a folder. By default, the served
          model''s.', type: string}
      key_variable: {default: null, description: The environment variable that holds the server's key., type: string}
      start:
        default: []
        description: Shell lines that start the server for each load. It is stopped afterwards.
        items: {type: string}
        type: array
      start_timeout: {default: 1800.0, description: How long the server may take to start., exclusiveMinimum: 0, type: number}
      request_timeout: {default: 600.0, description: How long a request may take before it counts as failed., exclusiveMinimum: 0,
        type: number}
      job: {$ref: '#/$defs/ServerJob', default: null}
    required: [logs, with, held_out, endpoint]
    title: ServerTest
    type: object
  TiersConfig:
    additionalProperties: false
    properties:
      measurements: {default: resources/ttft-measurements.csv, description: 'A CSV of measured times. The shipped constants
          are refitted to any other, and every scenario uses them.', type: string}
      further_points: {default: resources/reported/tiers.further-points.csv, description: 'A CSV of measured times that are
          only predicted, never fitted.', type: string}
      scenarios:
        additionalProperties: {$ref: '#/$defs/ScenarioEntry'}
        default: {}
        description: The sizings to run, by id.
        type: object
      plans:
        additionalProperties: {$ref: '#/$defs/PlanEntry'}
        default: {}
        description: The fleets to plan, by id.
        type: object
    title: TiersConfig
    type: object
  TraceEntry:
    additionalProperties: false
    properties:
      order:
        default: null
        description: 'The order of the replay. [default: time]'
        enum: [time, file]
        type: string
      interleave: {default: null, description: Let N conversations take turns., type: integer}
      requests: {default: null, description: Replay only the first N requests., type: integer}
      regroup: {default: null, description: Regroup into larger blocks of B tokens., type: integer}
      format: {default: null, description: 'mooncake, bailian, weka, lmcache, tokens, openai, wildchat, sharegpt, prompts,
          lengths or turns. By default it is recognised from the fields.', type: string}
      block_tokens: {default: null, description: 'Tokens in a block. For block ids it is inferred, and checked if given. Otherwise
          it is 16.', type: integer}
      tokenizer: {default: null, description: 'For text: the model''s hub name, or a local folder.', type: string}
      columns:
        additionalProperties: {type: string}
        default: null
        description: Name a column, such as time=arrived or input=usage.prompt. ROLE= ignores one. Roles include time, input,
          output, hashes, tokens, messages, model and conversation. Repeat as needed.
        type: object
      time_unit:
        default: null
        description: The unit of times that are numbers.
        enum: [days, s, ms, us, ns]
        type: string
      day_first: {default: null, description: How to read a date like 01/02/2024., type: boolean}
      cache_generated: {default: null, description: 'Keep replies in the cache too, where the log shows them.', type: boolean}
      ids:
        default: null
        description: 'Settles what a log leaves open. whole or turn: a row holds its whole prompt, or only the new turn. start:
          block ids cover only a prompt''s start. shared or separate: whether an id means the same in every file.'
        enum: [whole, turn, start, shared, separate]
        type: string
      title: {default: null, description: 'The name in figures and on the page. By default, the id.', type: string}
      logs:
        default: null
        description: Files or folders, read as one log.
        items: {type: string}
        minItems: 1
        type: array
      source: {default: null, description: A public trace that the `sources` file pins., type: string}
    title: TraceEntry
    type: object
additionalProperties: false
description: A cachecliff study, once its layers are merged. See config/README.md.
properties:
  name: {default: local, description: The run's name. Its files go to results/<name> and receipts/<name>., type: string}
  publications:
    default: [residency, headroom, tiers]
    description: 'The parts of the default study, which checks three publications, to start from: `true`, `false` or a list.'
    items:
      enum: [residency, headroom, tiers]
      type: string
    type: array
  strict: {default: false, description: Make a source that cannot be had an error. The published run is always strict., type: boolean}
  sources: {default: resources/sources.yaml, description: The file that pins public traces by URL and SHA-256., type: string}
  mirrors:
    default: []
    description: Folders searched by hash before a download, with CACHECLIFF_MIRROR.
    items: {type: string}
    type: array
  download: {default: true, description: Whether a source that is in no cache or mirror may be downloaded., type: boolean}
  cluster: {$ref: '#/$defs/Cluster', default: null}
  receipts: {$ref: '#/$defs/Receipts', default: null}
  residency: {$ref: '#/$defs/ResidencyConfig', default: null}
  headroom: {$ref: '#/$defs/HeadroomConfig', default: null}
  tiers: {$ref: '#/$defs/TiersConfig', default: null}
  servers:
    additionalProperties: {$ref: '#/$defs/ServerTest'}
    default: null
    type: object
title: Config
type: object
