package api

import (
	"fmt"
	"strings"
	"testing"
)

func TestVersionRules(t *testing.T) {
	for i, row := range []struct {
		err  error
		want string
	}{
		{CheckUpgrade("1.33.4", "1.34.3"), "<nil>"},
		{CheckUpgrade("1.34.3", "1.34.0"), "<nil>"},
		{CheckUpgrade("1.33.4", "1.35.0"), "to 1.34 first"},
		{CheckUpgrade("1.34.0", "1.33.9"), "never goes back"},
		{CheckKubelet("1.34.0", "n", "v1.34.3"), "<nil>"},
		{CheckKubelet("1.34.0", "n", "v1.31.0+vendor"), "<nil>"},
		{CheckKubelet("1.34.0", "n", ""), "<nil>"},
		{CheckKubelet("1.34.0", "n", "v1.30.9"), "at most 3"},
		{CheckKubelet("1.34.3", "n", "v1.35.0"), "no older than any kubelet"},
	} {
		if got := fmt.Sprint(row.err); !strings.Contains(got, row.want) {
			t.Errorf("row %d: got %s, want %s", i, got, row.want)
		}
	}
}
