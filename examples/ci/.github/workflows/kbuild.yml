# Plans each pull request with no key, and builds and pushes on main.
#
# Repository variables:  KBUILD_REPOSITORY and KBUILD_REVISION (kbuild's git URL and commit),
#                        AWS_REGION, CACHE_READER_ROLE, CACHE_WRITER_ROLE
# Environment "cache", open to main alone:  the secret KBUILD_SIGNING_KEY
name: kbuild

on:
  pull_request:
  push:
    branches: [main]

permissions: {}

concurrency:
  group: kbuild-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  KBUILD_REPOSITORY: ${{ vars.KBUILD_REPOSITORY }}
  KBUILD_REVISION: ${{ vars.KBUILD_REVISION }}
  AWS_EC2_METADATA_DISABLED: "true"

jobs:
  plan:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      id-token: write
      pull-requests: write
    env:
      # A fork's run gets no role and cannot comment. It builds by itself, and has the job's summary.
      IS_OURS: ${{ github.event.pull_request.head.repo.full_name == github.repository }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # the merge, and its first parent to compare with
          persist-credentials: false
      - &restore-kbuild
        uses: actions/cache@v4
        with:
          path: ~/.kbuild-tool
          key: tool-kbuild-${{ runner.arch }}-${{ vars.KBUILD_REVISION }}
      - &install-kbuild
        name: Install kbuild
        run: |
          if [ ! -x ~/.kbuild-tool/bin/kbuild ]; then
            cargo install --locked --git "$KBUILD_REPOSITORY" --rev "$KBUILD_REVISION" --root ~/.kbuild-tool kbuild
          fi
          echo ~/.kbuild-tool/bin >>"$GITHUB_PATH"
      - name: Plan
        run: |
          kbuild validate
          kbuild plan --against HEAD^1 --format markdown | tee "$RUNNER_TEMP/plan.md" >>"$GITHUB_STEP_SUMMARY"
      - name: Comment
        if: env.IS_OURS == 'true'
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.number }}
        run: gh pr comment "$NUMBER" --edit-last --create-if-none --body-file "$RUNNER_TEMP/plan.md"
      - uses: aws-actions/configure-aws-credentials@v5
        if: env.IS_OURS == 'true'
        with:
          role-to-assume: ${{ vars.CACHE_READER_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - &name-store
        name: Name the store
        id: store
        run: |
          kbuild cache key --locked --json | jq -r '"json=\(tojson)"' >>"$GITHUB_OUTPUT"
      - uses: actions/cache/restore@v4
        with: &store
          path: ~/.cache/kbuild
          key: ${{ fromJSON(steps.store.outputs.json).key }}
          restore-keys: |
            ${{ fromJSON(steps.store.outputs.json).restore_keys[0] }}
            ${{ fromJSON(steps.store.outputs.json).restore_keys[1] }}
      - name: Check that the images build
        run: kbuild images --locked --ids-only

  push:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    environment: cache
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - *restore-kbuild
      - *install-kbuild
      - uses: aws-actions/configure-aws-credentials@v5
        with:
          role-to-assume: ${{ vars.CACHE_WRITER_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
      - *name-store
      - uses: actions/cache@v4
        with: *store
      - name: Build and push
        env:
          SIGNING_KEY: ${{ secrets.KBUILD_SIGNING_KEY }}
        run: |
          export KBUILD_SIGNING_KEY_FILE=$RUNNER_TEMP/signing.key
          (umask 077 && printenv SIGNING_KEY >"$KBUILD_SIGNING_KEY_FILE")
          kbuild cache push --locked
          kbuild images --locked --ids-only
          kbuild cache gc --max-size 2GiB
