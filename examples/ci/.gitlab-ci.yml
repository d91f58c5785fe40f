# Plans each merge request with no key, and builds and pushes on the default branch.
#
# CI/CD variables:  KBUILD_REPOSITORY and KBUILD_REVISION (kbuild's git URL and commit),
#                   AWS_REGION, CACHE_READER_ROLE, CACHE_WRITER_ROLE,
#                   and for comments NOTE_TOKEN (masked; a project token with the api scope)
# Protected, of type File, for the environment "cache":  KBUILD_SIGNING_KEY_FILE

workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH

stages: [prepare, build]

variables:
  KBUILD_STORE: $CI_PROJECT_DIR/.kbuild-store
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ROLE_ARN: $CACHE_READER_ROLE

default:
  image: rust:1.95
  id_tokens:
    ID_TOKEN:
      aud: sts.amazonaws.com
  before_script:
    - export PATH="$CI_PROJECT_DIR/.kbuild-tool/bin:$PATH"
    - AWS_WEB_IDENTITY_TOKEN_FILE=$(mktemp) && export AWS_WEB_IDENTITY_TOKEN_FILE
    - printenv ID_TOKEN >"$AWS_WEB_IDENTITY_TOKEN_FILE"

# A job cannot name its own cache, so this one does it for the others.
prepare:
  stage: prepare
  cache:
    key: tool-kbuild-$KBUILD_REVISION
    paths: [.kbuild-tool]
  script:
    - test -x .kbuild-tool/bin/kbuild ||
      cargo install --locked --git "$KBUILD_REPOSITORY" --rev "$KBUILD_REVISION" --root .kbuild-tool kbuild
    - kbuild validate
    - key=$(kbuild cache key --locked)
    - echo "STORE_KEY=$key" >store.env
  artifacts:
    paths: [.kbuild-tool]
    expire_in: 1 day
    reports:
      dotenv: store.env

.with-store:
  stage: build
  cache:
    key: $STORE_KEY
    paths: [.kbuild-store]

plan:
  extends: .with-store
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    GIT_DEPTH: "0"
  script:
    - kbuild plan --against "$CI_MERGE_REQUEST_DIFF_BASE_SHA" --format markdown >plan.md
    - |
      if [ -n "${NOTE_TOKEN:-}" ]; then
        echo "PRIVATE-TOKEN: $NOTE_TOKEN" |
          curl --fail --silent --show-error --output /dev/null --header @- --data-urlencode body@plan.md \
            "$CI_API_V4_URL/projects/$CI_MERGE_REQUEST_PROJECT_ID/merge_requests/$CI_MERGE_REQUEST_IID/notes"
      fi
    - kbuild images --locked --ids-only
  artifacts:
    expose_as: plan
    paths: [plan.md]

push:
  extends: .with-store
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  environment: cache
  variables:
    AWS_ROLE_ARN: $CACHE_WRITER_ROLE
  script:
    - kbuild cache push --locked
    - kbuild images --locked --ids-only
    - kbuild cache gc --max-size 2GiB
