# Converts one shard of a log of many files. `shards(entry, options)` in sources.smk plans these jobs.


rule convert_shard:
    input:
        lambda w: files_of_job(RUN, w.job),
    output:
        touch(str(RUN.shards / "{job}.done")),
    log:
        log_file("shards/{job}"),
    conda:
        ANALYSIS_ENV
    params:
        call=call("shards:convert", record=False, job=lambda w: w.job),
        files=named_files,
    shell:
        STEP
