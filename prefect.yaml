# The scheduled flows, for the work pool `lknn`: edit the parameters, then `prefect deploy --all`.
# The entry points are modules of the installed package, so workers pull no code. Paths must be
# absolute or s3://, and parameters are stored in clear.
name: lknn
pull: []

definitions:
  pool: &pool
    name: lknn
    job_variables:
      env:
        DO_NOT_TRACK: "1"
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
        PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS: "false"
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: pooled
    entrypoint: lknn.flows.jobs.build
    schedules: [{ cron: "0 * * * *", timezone: UTC }]
    concurrency_limit: *one_at_a_time
    work_pool: *pool
    parameters:
      files: [/data/training]
      index: /data/index
      settle_seconds: 30
      options:
        label: label
        scheduler: tcp://scheduler:8786

  - name: pooled
    entrypoint: lknn.flows.jobs.classify_new_files
    schedules: [{ cron: "* * * * *", timezone: UTC }]
    concurrency_limit: *one_at_a_time
    work_pool: *pool
    parameters:
      index: /data/index
      folder: /data/incoming
      out: /data/results
      options:
        scheduler: tcp://scheduler:8786
