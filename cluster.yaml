# A raycap cluster on AWS. Create the bucket and roles of deploy/aws.yaml first; docs/clusters.md has the steps.
cluster_name: raycap
max_workers: 5
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2 # EDIT: the bucket's region
  # One zone, since traffic between zones is billed. Name another if this one has no g6e nodes to give.
  availability_zone: us-west-2a # EDIT: a zone of that region
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

setup_commands:
  # EDIT: the bucket, and how many GPUs a job takes.
  - bash ~/raycap-source/deploy/setup.sh s3://YOUR-BUCKET/raycap 4

head_node_type: head
available_node_types:
  head:
    # It runs the drivers and MLflow. With no CPUs to offer, it gets no task that could exhaust its memory.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: raycap-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
  gpu:
    # A job's GPUs share one node: the GAN stage averages about 900 MB at each step.
    min_workers: 0
    max_workers: 1 # one more for each further trial of a parallel sweep; raise the total above too
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6e.12xlarge # four L40S with 48 GB each
      ImageId: *image
      IamInstanceProfile: {Name: raycap-worker}
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot} # remove for on-demand nodes
  cpu:
    # For data and completion that the GPU nodes have no CPUs left for.
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      ImageId: *image
      IamInstanceProfile: {Name: raycap-worker}
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/raycap-source/LICENSE: LICENSE
  ~/raycap-source/README.md: README.md
  ~/raycap-source/pyproject.toml: pyproject.toml
  ~/raycap-source/configs: configs
  ~/raycap-source/deploy: deploy
  ~/raycap-source/jobs: jobs
  ~/raycap-source/raycap: raycap
  ~/raycap-source/tables: tables
  ~/raycap-source/tune_spaces: tune_spaces
rsync_exclude: ["**/__pycache__"]

head_setup_commands:
  # SPICE's models. Without them a job still gives the other scores.
  - ~/raycap-env/bin/python -c 'from pycocoevalcap.spice.spice import Spice; Spice()' || true
worker_setup_commands: []

# Ray's security group admits SSH alone from outside, and its token authentication stays on.
head_start_ray_commands:
  - ray stop
  - >-
    setsid nohup flock --nonblock ~/mlflow.lock raycap mlflow-server
    >> ~/mlflow-server.log 2>&1 < /dev/null &
  - >-
    ulimit -n 65536; cd ~/raycap-source &&
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
  - >-
    setsid nohup raycap watch-spot --address=$RAY_HEAD_IP:6379 --metadata=http://169.254.169.254
    >> ~/watch-spot.log 2>&1 < /dev/null &
