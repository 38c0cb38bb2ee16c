package config_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/appliance/config"
)

func TestSharedPort(t *testing.T) {
	const file = "sharedPort: {url: 'HTTPS://Berth.example.org/', acmeDirectory: 'https://ca.example.org'}"
	if cfg, err := config.Parse([]byte(file)); err != nil || cfg.SharedPort.URL != "https://berth.example.org" {
		t.Errorf("got %+v, %v", cfg, err)
	}
	for _, test := range [][3]string{
		{"HTTPS://", "", "sharedPort.url"}, {"acmeDirectory", "listen", "give either"},
		{"{", "{listen: '443', ", "sharedPort.listen"}, {"{", "{dispatcher: true, ", "needs links.relay"},
	} {
		if _, err := config.Parse([]byte(strings.Replace(file, test[0], test[1], 1))); err == nil || !strings.Contains(err.Error(), test[2]) {
			t.Errorf("with %q: got %v, want %s", test[1], err, test[2])
		}
	}
}
