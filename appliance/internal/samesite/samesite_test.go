package samesite_test

import (
	"net/http/httptest"
	"testing"

	"github.com/berth/berth/appliance/internal/samesite"
)

func TestOnlyTheOwnOriginPasses(t *testing.T) {
	const own, app = "https://berth.example.org", "https://shop-1.berth.example.org"
	for _, test := range []struct {
		method, origin, site string
		passes               bool
	}{
		{"POST", own, "same-origin", true}, {"POST", own, "", true}, {"GET", "", "same-origin", true}, {"GET", "", "none", true}, {"GET", "", "", true},
		{"POST", "", "", false}, {"DELETE", "null", "", false}, {"POST", app, "same-site", false}, {"POST", own + ":20001", "", false},
		{"GET", "", "same-site", false}, {"GET", "", "cross-site", false}, {"GET", app, "", false},
	} {
		r := httptest.NewRequest(test.method, own+"/api", nil)
		r.Header.Set("Origin", test.origin)
		r.Header.Set("Sec-Fetch-Site", test.site)
		if err := samesite.Check(r); (err == nil) != test.passes {
			t.Errorf("%+v gives %v", test, err)
		}
	}
}
