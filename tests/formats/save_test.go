//go:build linux

package formats

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/oci"
	"github.com/berth/berth/tests/internal/rig"
)

// save has an appliance store a little of each kind, and writes that as a set.
func save(t *testing.T, set string) {
	d := rig.NewHost(t).WithBlankImage().Serve("")
	d.Berth("config", "apply", d.File("publicNames: [localhost]"))
	web := d.Create("web")
	web.Kubectl("create", "configmap", "kept", "--from-literal=word=plain")
	web.Kubectl("create", "secret", "generic", "kept", "--from-literal=word=sealed")
	var known facts
	known.Token = strings.TrimSpace(web.Kubectl("create", "token", "default", "--duration=800000h"))
	known.Kubeconfig, known.Revoked = d.Berth("cluster", "kubeconfig", "web", "--ttl=0"), d.Berth("cluster", "kubeconfig", "web", "--ttl=0")
	var issued api.CredentialList
	rig.Check(t, json.Unmarshal([]byte(d.Berth("cluster", "credentials", "web", "-o", "json")), &issued))
	d.Berth("cluster", "revoke", "web", issued.Items[len(issued.Items)-1].Serial)
	d.Berth("cluster", "revoke-owner", deniedOwner)
	var image bytes.Buffer
	rig.Check(t, oci.Write(&image, imageName, runtime.GOARCH, []byte("a program")))
	d.Berth("cluster", "load-image", "web", d.File(image.String()))
	web.ApplyFlow("{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: kept}, spec: {accessModes: [ReadWriteOnce], volumeMode: Block, resources: {requests: {storage: 16Mi}}}}")
	web.AwaitKubectl("Bound", "get", "pvc", "kept")
	known.Volume = web.Kubectl("get", "pvc", "kept", "-o", "jsonpath={.spec.volumeName}")
	d.Output(d.Command("dd", "if="+d.File(volumeWord), "of="+known.disk(d), "conv=notrunc"))
	d.Berth("cluster", "backup", "web", "--to", filepath.Join(set, backupFile))
	d.Berth("cluster", "stop", "web", "--wait")
	status := d.Object("web").Status
	known.Instance, known.URL, known.Version = status.Instance, status.URL, status.Version

	d.Berth("market", "up", "--wait")
	known.MarketAuthority, known.MarketApps = market(d, "network.caBundle"), market(d, "apps[*].did")

	// psql's own commands differ between its versions, and the server that loads the dump has its superuser already.
	withPostgres(d, `pg_dumpall --no-role-passwords | sed -E '/^\\(un)?restrict |^(CREATE|ALTER) ROLE postgres\b/d' | gzip -9n >"$1"`, filepath.Join(set, dumpFile))
	d.Stop()
	d.Output(d.Command("tar", "--create", "--gzip", "--file", filepath.Join(set, stateFile), "--numeric-owner", "--directory", d.State,
		"--exclude=./postgres", "--exclude=*.log", "--exclude=./lock", "."))
	text, err := json.MarshalIndent(known, "", "  ")
	rig.Check(t, err)
	rig.Check(t, os.WriteFile(filepath.Join(set, factsFile), append(text, '\n'), 0o644))
}
