# For the jobs of a server test: aiperf, which chooses its own numpy, psutil and prometheus-client, and what dispatch imports.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
  - pip:
      - aiperf==0.13.0
      - filelock>=3.16
      - submitit==1.5.4
