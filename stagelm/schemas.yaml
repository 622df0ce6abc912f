# JSON schemas of the files that stagelm reads back. A file that does not follow its schema is reported as damaged.
object: {type: object}

versioned:
  type: object
  required: [format]
  properties: {format: &integer {type: integer}}

adapter_config:
  type: object
  properties: {base_model_name_or_path: &text_or_null {type: [string, "null"]}, revision: *text_or_null}

history:
  type: array
  items: {type: object, required: [stage, epoch, train_loss, valid_loss]}

run:  # RUN/run.json
  type: object
  required: [finished, finished_stages, reader, path, settings]
  properties:
    finished: &boolean {type: boolean}
    finished_stages: *integer
    reader: *integer
    path: *text_or_null
    settings:
      type: object
      required: [values, checksums, stages, given, recipes]
      additionalProperties: false
      properties:
        values: &object {type: object}
        checksums: *object
        stages: {type: array, items: {type: object, required: [train], properties: {train: &texts {type: array, items: &text {type: string}}}}}
        given: *texts
        recipes: *texts

verdict:  # RUN/verdict.json
  type: object
  required: [changes, rows, source, losses, is_finished]
  properties:
    rows: *integer
    source: {enum: [held_out, test, folds]}
    losses: {type: array, items: &number {type: number}}
    changes:
      type: array
      items:
        type: object
        required: [metric, before, after, p_value]
        properties:
          metric: *text
          p_value: &number_or_null {type: [number, "null"]}
          after: &score
            type: object
            required: [value, low, high, rows]
            additionalProperties: false
            properties: {value: *number, low: *number_or_null, high: *number_or_null, rows: *integer}
          before: {<<: *score, type: [object, "null"]}

folds:  # RUN/folds.json
  type: object
  required: [key, temperature, metrics, verdict]
  properties:
    temperature: *number
    earlier: *number
    metrics: {type: object, additionalProperties: *number}
    held_out: {type: array, items: {type: array, items: *number, minItems: 6, maxItems: 6}}

finding:  # a line of an audit's findings.jsonl
  type: object
  required: [file, line, kind]
  properties:
    file: *text
    line: {type: integer}
    item: {type: integer}
    suggested: *text
    fix: {enum: [relabel, remove, null]}

model:  # RUN/model/stagelm.json
  type: object
  required: [origin, weights, tokenizer, data, seed, parameters, trained_parameters, processed_tokens, loss_tokens]
  dependentRequired: {draft: [base, revision]}
  dependentSchemas: {draft: {properties: {base: *text}}}
  properties:
    origin: *text
    module: *text
    distilled_from: *text
    onnx: *text
    backbone_adapter: *text
    seed: *integer
    parameters: *integer
    trained_parameters: *integer
    processed_tokens: *integer
    loss_tokens: *integer
    answers: *boolean
    multi_turn: *boolean
    ignore_keys: {type: array, items: *text}
    base: *text_or_null
    base_fingerprint: *text_or_null
    revision: *text_or_null
    prompt_template: *text_or_null
    system: *text_or_null
    lineage: {type: object, required: [base_model], additionalProperties: *text}
    media_options: *object
    checksums: *object
    data:
      type: array
      items:
        type: object
        required: [stage, use, name, sha256]
        properties: {labelled_by: {type: object, additionalProperties: *integer}}
    weights:
      type: object
      required: [stage, step, valid_loss]
      properties: {stage: *integer, step: *integer, valid_loss: {type: [number, "null"]}}
    tokenizer: {type: [object, "null"], required: [source, size], properties: {source: *text, size: *integer}}
    decider:
      type: object
      required: [readout, order, table, columns]
      properties: {readout: *text, order: *text_or_null, table: {type: [object, "null"]}, columns: *object}
    draft: {type: object, required: [target], properties: {target: *text}}
    reference:
      type: object
      required: [name, revision, fingerprint, is_base]
      properties: {name: *text, revision: *text_or_null, fingerprint: *text, is_base: *boolean}
    teacher: {type: object, required: [revision, fingerprint], properties: {revision: *text_or_null, fingerprint: *text}}
