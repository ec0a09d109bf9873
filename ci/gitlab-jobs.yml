# The child pipeline. `stage.sh plan` adds a job for each cell, which extends .build or .smoke-gpu.
# The compiler cache outlives a pipeline, in TORCHKILN_CACHE_DIR on the shared file system.
stages: [build, smoke-gpu, publish]

.reported:
  artifacts:
    when: always
    reports:
      junit: reports/*.xml

.build:
  extends: .reported
  stage: build
  tags: [kiln-build]
  timeout: 24 hours
  script:
    - ci/stage.sh build

.smoke-gpu:
  extends: .reported
  stage: smoke-gpu
  timeout: 1 hour
  script:
    - ci/stage.sh smoke-gpu

publish:
  stage: publish
  tags: [kiln-login]
  # What failed is still in staging, which is not uploaded.
  when: always
  environment: channel
  script:
    - ci/stage.sh publish
