version: "2"

run:
  build-tags: [vm, conformance]

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - misspell
    - nilerr
    - nolintlint
    - revive
    - sloglint
    - unconvert
  settings:
    # Imports point one way. docs/architecture.md has the picture.
    depguard:
      rules:
        netns:
          files: ["**/netns/**"]
          deny:
            - {pkg: github.com/berth/berth/appliance, desc: netns is the lowest layer}
            - {pkg: github.com/berth/berth/components, desc: netns is the lowest layer}
            - {pkg: github.com/berth/berth/init, desc: netns is the lowest layer}
            - {pkg: github.com/berth/berth/image, desc: netns is the lowest layer}
        components:
          files: ["**/components/**"]
          deny:
            - {pkg: github.com/berth/berth/appliance, desc: components use only netns and each other}
            - {pkg: github.com/berth/berth/init, desc: components use only netns and each other}
            - {pkg: github.com/berth/berth/image, desc: components use only netns and each other}
        init-and-image:
          files: ["**/init/**", "**/image/**"]
          list-mode: lax
          allow:
            - github.com/berth/berth/appliance/api
            - github.com/berth/berth/appliance/config
          deny:
            - {pkg: github.com/berth/berth/appliance, desc: of the appliance only api and config may be used here}
        appliance:
          files: ["**/appliance/**"]
          deny:
            - {pkg: github.com/berth/berth/init, desc: only main joins the roles}
            - {pkg: github.com/berth/berth/image, desc: only main joins the roles}
        controlplane:
          files: ["**/appliance/internal/controlplane/**"]
          list-mode: lax
          allow:
            - github.com/berth/berth/appliance/internal/controller/controllertest
          deny:
            - {pkg: github.com/berth/berth/appliance/internal/controller, desc: a control plane knows no controller}
            - {pkg: github.com/berth/berth/appliance/internal/httpapi, desc: a control plane knows no route}
            - {pkg: github.com/berth/berth/appliance/internal/nodes, desc: nodes subscribe to the registry}
        # Package nodes runs the controllers of one cluster's nodes in one worker.
        controllers:
          files:
            - "**/appliance/**"
            - "!**/appliance/daemon/**"
            - "!**/appliance/internal/controller/**"
            - "!**/appliance/internal/nodes/*.go"
            - "!$test"
          list-mode: lax
          allow:
            - github.com/berth/berth/appliance/internal/controller/controllertest
          deny:
            - {pkg: github.com/berth/berth/appliance/internal/controller/, desc: only daemon and nodes construct controllers}
        below-the-daemon:
          files: ["**/appliance/internal/**", "!**/appliance/internal/httpapi/**"]
          deny:
            - {pkg: github.com/berth/berth/appliance/cli, desc: dependencies point down}
            - {pkg: github.com/berth/berth/appliance/daemon, desc: dependencies point down}
            - {pkg: github.com/berth/berth/appliance/internal/httpapi, desc: only daemon serves the routes}
        leaves:
          files: ["**/appliance/api/**", "**/appliance/config/**"]
          list-mode: lax
          allow: [github.com/berth/berth/appliance/internal/kubeversion]
          deny:
            - {pkg: github.com/berth/berth/appliance/cli, desc: api and config are portable leaves}
            - {pkg: github.com/berth/berth/appliance/daemon, desc: api and config are portable leaves}
            - {pkg: github.com/berth/berth/appliance/internal, desc: api and config are portable leaves}
            - {pkg: github.com/berth/berth/components, desc: api and config are portable leaves}
            - {pkg: github.com/berth/berth/netns, desc: api and config are portable leaves}
    errcheck:
      exclude-functions: [crypto/rand.Read]
    revive:
      rules:
        - name: package-comments
        - name: exported
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T,testing.TB,*testing.B"}]
        - name: error-return
        - name: indent-error-flow
        - name: receiver-naming
        - name: var-naming
    sloglint:
      static-msg: true
    staticcheck:
      # Errors may start with a proper name, such as Kubernetes.
      checks: [all, -ST1000, -ST1005, -QF1008]
  exclusions:
    presets: [std-error-handling]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

formatters:
  enable: [gofmt]
