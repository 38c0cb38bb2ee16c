package firstboot

import (
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
)

func FuzzCommandLine(f *testing.F) {
	f.Add(`quiet "ds=nocloud;s=http://192.0.2.1/%s?a=;h=pier\;i=1" cloud-config-url=file:///a network-config=H4sI`)
	f.Add("ds=NoCloud-net;seedfrom=http://192.0.2.1/a/?key=b")
	f.Fuzz(func(t *testing.T, line string) {
		var options bootOptions
		options.parse(line, "there")
		_, _ = decodeArgument(options.network) // it must only return
		if address := options.url(); (address == "") != (options.source == "") || len(strings.Fields(address)) > 1 || !strings.Contains(fileURL(address, "user-data"), "user-data") {
			t.Errorf("%q gives %+v", line, options)
		}
	})
}

// A platform writes the meta-data, so once that is read, nothing in it may cost the machine its configuration.
func FuzzMetaData(f *testing.F) {
	f.Add([]byte("instance-id: a\nlocal-hostname: Not_A_Name\npublic-keys: {a: [b, {c: d}]}\n"))
	f.Add([]byte(`{"uuid": "a", "name": "pier", "public_keys": {"a": "ssh-ed25519 AAAA"}, "keys": [{"type": "ssh", "data": "b"}]}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, parse := range []func([]byte) (*config.MetaData, error){config.ParseMetaData, parseDriveMetaData} {
			if meta, err := parse(data); err == nil {
				if _, _, err := (config.Reader{MetaData: meta}).Read([]byte("#cloud-config\n")); err != nil {
					t.Errorf("%q gives %v", data, err)
				}
			}
		}
	})
}
