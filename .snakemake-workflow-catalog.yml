usage:
  mandatory-flags:
    desc: >-
      No flag is needed. The rules import the cachecliff library, so first run `pip install .` in the environment that
      runs Snakemake.
    flags: ""
  software-stack-deployment:
    conda: true
    singularity: false
    singularity+conda: false
  report: true
