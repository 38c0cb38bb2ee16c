package firstboot_test

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/berth/berth/appliance/config/configtest"
	"github.com/berth/berth/appliance/config/netconfig"
)

const (
	fromCmdline = "the URL on the kernel's command line"
	serial      = "sys/class/dmi/id/product_serial"
)

// serve answers by path and query. It is not available for the first requests that busy counts.
func serve(t *testing.T, content files, busy int32) string {
	var requests atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if text, ok := content[r.RequestURI]; requests.Add(1) <= busy {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else if ok {
			fmt.Fprint(w, text)
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestFormsOfURL(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	url := serve(t, files{
		"/a/user-data": userData("a"), "/b/user-data?token=1": userData("b"), "/c/user-data.yaml": userData("c"),
		"/Acme%20Inc/user-data": userData("d"), "/e.yaml": userData("e"), "/f?file=user-data": userData("f"),
		"/nameless/user-data": userData(""), "/nameless/meta-data": "local-hostname: g",
	}, 0)
	for line, hostname := range map[string]string{
		"quiet ds=nocloud;s=URL/a/ panic=30\n":          "a",
		`ds=NoCloud-net\;seedfrom=URL/a`:                "a",
		"'ds=nocloud;s=URL/b/?token=1'":                 "b",
		"ds=nocloud;s=URL/c/%s.yaml":                    "c",
		"ds=nocloud;s=URL/__dmi.system-manufacturer__/": "d",
		"cloud-config-url=URL/e.yaml":                   "e",
		"ds=nocloud;s=URL/f?file=":                      "f",
		"ds=nocloud;s=URL/nameless/":                    "g",
		"ds=nocloud;h=h;s=URL/nameless/":                "h",
	} {
		for file, source := range map[string]string{"proc/cmdline": fromCmdline, serial: "the URL in SMBIOS"} {
			m := newMachine(t)
			m.write("sys/class/dmi/id/sys_vendor", "Acme Inc\n")
			m.write(file, strings.Replace(line, "URL", url, 1))
			if m.want(source, hostname); len(m.online) != 1 {
				t.Errorf("%s: the network was called for %d times, want once", line, len(m.online))
			}
		}
	}
}

func TestURLOutranksDisksAndUsesTheirNetwork(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	url := serve(t, files{
		"/smbios/user-data": userData("smbios"), "/meta/user-data": userData("meta"),
		"/kernel/user-data": userData("kernel"), "/kernel/network-config": strings.Replace(network, ".5/", ".6/", 1),
	}, 2)
	m := newMachine(t)
	m.seedPartition("vda", files{"user-data": userData("own"), "network-config": network, "meta-data": "seedfrom: " + url + "/meta/"})
	m.want("the seed partition /dev/vda6", "meta")
	m.write(serial, "ds=nocloud;s="+url+"/smbios/\n")
	wantAddress(t, m.want("the URL in SMBIOS", "smbios").Network, "192.0.2.5/24")
	m.write("proc/cmdline", "ds=nocloud;s="+url+"/kernel/")
	wantAddress(t, m.want(fromCmdline, "kernel").Network, "192.0.2.6/24")
	wantAddress(t, m.online[2], "192.0.2.5/24")

	packed := base64.StdEncoding.EncodeToString([]byte(configtest.Gzip(strings.Replace(network, ".5/", ".7/", 1))))
	m.write("proc/cmdline", "ds=nocloud;s="+url+"/kernel/ network-config="+packed)
	wantAddress(t, m.want(fromCmdline, "kernel").Network, "192.0.2.7/24")
	wantAddress(t, m.online[3], "192.0.2.7/24")
}

func TestURLFailures(t *testing.T) {
	if !configtest.Isolated(t) {
		return
	}
	m := newMachine(t)
	m.seedPartition("vda", files{"user-data": userData("own")})
	m.write(serial, "ds=nocloud;s="+serve(t, nil, 0)+"/")
	m.wantError("/user-data: file does not exist")

	m.write(serial, "ds=nocloud;s=http://user:hunter2@127.0.0.1:1/?token=hunter2")
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	_, err := m.read(ctx)
	if configtest.WantError(t, err, "fetch http://127.0.0.1:1/user-data: the server is not available"); strings.Contains(fmt.Sprint(err), "hunter2") {
		t.Errorf("the error gives a secret away: %v", err)
	}

	seed, err := m.find()
	configtest.Must(t, err)
	_, err = seed.Read(t.Context(), func(context.Context, *netconfig.Config) error { return errors.New("no cable") })
	configtest.WantError(t, err, "a URL needs the network: no cable")
}
