package firstboot_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/netconfig"
	"github.com/berth/berth/appliance/config/seedfs"
	"github.com/berth/berth/init/internal/firstboot"
	"github.com/berth/berth/init/internal/signature/signaturetest"
)

// A guarded machine has encrypted data, and was configured with the operator's key.
type guarded struct {
	*machine
	operator signaturetest.Key
	first    string
}

func newGuarded(t *testing.T) guarded {
	key := signaturetest.NewKey(t, "ed25519")
	return guarded{newMachine(t), key, "#cloud-config\nhostname: first\nssh_authorized_keys: [" + key.Public + "]\n"}
}

func (g guarded) read() (*firstboot.Data, error) {
	g.t.Helper()
	doc, err := config.Reader{}.ReadDocument([]byte(g.first))
	configtest.Must(g.t, err)
	settings, err := json.Marshal(doc)
	configtest.Must(g.t, err)
	seed, err := g.find()
	configtest.Must(g.t, err)
	seed.Trusted = &firstboot.Data{Config: doc.Config, Settings: settings}
	return seed.Read(g.t.Context(), func(context.Context, *netconfig.Config) error { return nil })
}

// wants reads the seed, and checks its host name, or else its error.
func (g guarded) wants(hostname, refusal string) {
	g.t.Helper()
	data, err := g.read()
	if refusal != "" {
		configtest.WantError(g.t, err, refusal)
	} else if err != nil || data.Config.Hostname != hostname {
		g.t.Errorf("got %+v, %v; want %s", data, err, hostname)
	}
}

// signed adds the sums of a seed's files, each line in the given form, and their signature.
func signed(t *testing.T, key signaturetest.Key, line string, seed files) files {
	var sums []byte
	for name, text := range seed {
		sums = fmt.Appendf(sums, line, sha256.Sum256([]byte(text)), name)
	}
	signature, err := key.Signer(seedfs.Namespace)(sums)
	configtest.Must(t, err)
	return with(seed, files{seedfs.Sums: string(sums), seedfs.Signature: string(signature)})
}

// with returns a changed copy, in which "" takes a file away.
func with(seed, changes files) files {
	seed = maps.Clone(seed)
	maps.Copy(seed, changes)
	maps.DeleteFunc(seed, func(_, text string) bool { return text == "" })
	return seed
}

const sumLine = "%x  %s\n"

func TestChangedSeedNeedsTheOperatorsSignature(t *testing.T) {
	g, stranger := newGuarded(t), signaturetest.NewKey(t, "ed25519")
	g.seedPartition("vda", files{"user-data": g.first + "# only a comment\n"})
	g.wants("first", "")

	changed := files{"user-data": userData("second"), "network-config": network}
	for _, line := range []string{sumLine, "%x *./%s\n", "\uFEFF%X  %s\r\n"} {
		g.seedPartition("vda", signed(t, g.operator, line, changed))
		g.wants("second", "")
	}

	good := signed(t, g.operator, sumLine, changed)
	own := signed(t, stranger, sumLine, files{"user-data": "#cloud-config\nssh_authorized_keys: [" + stranger.Public + "]\n"})
	for _, c := range []struct {
		seed    files
		refusal string
	}{
		{changed, "it has none"},
		{files{"user-data": g.first, "network-config": network}, "it has none"},
		{files{"user-data": g.first, "meta-data": "public-keys: [" + stranger.Public + "]"}, "it has none"},
		{own, "does not trust"},
		{with(own, files{seedfs.Signature: good[seedfs.Signature]}), "changed after it was signed"},
		{with(good, files{"user-data": own["user-data"]}), "user-data is not the one that was signed"},
		{with(good, files{"meta-data": "public-keys: [" + stranger.Public + "]"}), "meta-data is not the one that was signed"},
		{with(good, files{"network-config": ""}), `"network-config" was signed with it and is missing`},
		{files{"user-data": "#include\nfile://" + configtest.Save(t, "own", g.first)}, "only http and https URLs"},
	} {
		g.seedPartition("vda", c.seed)
		g.wants("", c.refusal)
	}

	g.seedPartition("vda", good)
	g.write(serial, "ds=nocloud;h=other")
	g.wants("", "cannot be signed")
}

func TestSignatureCoversWhatIsFetched(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	g := newGuarded(t)
	served := files{"/part": userData("included")}
	for name, text := range signed(t, g.operator, sumLine, files{"user-data": userData("served")}) {
		served["/seed/"+name], served["/other/"+name] = text, strings.Replace(text, "served", "other", 1)
	}
	url := serve(t, served, 0)
	for text, refusal := range map[string]string{served["/part"]: "", userData("earlier"): "an #include is not the one that was signed"} {
		seed := signed(t, g.operator, sumLine, files{"user-data": "#include\n" + url + "/part\n", "part": text})
		g.seedPartition("vda", with(seed, files{"part": ""}))
		g.wants("included", refusal)
	}
	g.write(serial, "ds=nocloud;s="+url+"/seed/")
	g.wants("served", "")
	g.write(serial, "ds=nocloud;s="+url+"/other/")
	g.wants("", "user-data is not the one that was signed")
}

// An earlier release trusted such a seed without its files, so an update must not make it look changed.
func TestFilesWaitForASignature(t *testing.T) {
	g := newGuarded(t)
	seed := files{"user-data": g.first + "write_files: [{path: /etc/berth/ca.pem, content: authority}]\n"}
	for want, seed := range map[string]files{"": seed, "authority": signed(t, g.operator, sumLine, seed)} {
		g.seedPartition("vda", seed)
		data, err := g.read()
		configtest.Must(t, err)
		if got := string(data.Files["ca.pem"]); got != want || (len(data.Warnings) == 1) != (want == "") {
			t.Errorf("got %q and %q, want %q", got, data.Warnings, want)
		}
		dir := t.TempDir()
		firstboot.Settle(dir, data, nil)
		last, err := firstboot.LastGood(dir)
		configtest.Must(t, err)
		configtest.Must(t, firstboot.WriteFiles(dir+"/files", last.Files))
		if written, _ := os.ReadFile(dir + "/files/ca.pem"); string(written) != want {
			t.Errorf("the next boot writes %q, want %q", written, want)
		}
	}
}
