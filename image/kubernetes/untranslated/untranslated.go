// Package untranslated keeps all programs but kubectl from unpacking kubectl's translations, which is a third of their time before main.
//
// kubectl's packages ask for those as they are initialised. This one comes first, since Go goes by import path among the packages
// whose imports are ready.
package untranslated

import (
	"os"
	"path/filepath"

	"k8s.io/kubectl/pkg/util/i18n"
)

func init() {
	if filepath.Base(os.Args[0]) != "kubectl" {
		_ = i18n.SetLoadTranslationsFunc(func() error { return nil }) // it fails if they are loaded already, which only costs time
	}
}
